title: Review the last commit
nodes:
  - id: security
    task: Review the last commit for security faults.
  - id: speed
    task: Review the last commit for what would be slow on large inputs.
  - id: tests
    task: Say what the last commit leaves untested.
  - id: verdict
    agent: reviewer
    after: [security, speed, tests]
    task: Merge these reviews into one list, the worst first.
