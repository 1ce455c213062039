title: Add CSV export
nodes:
  - id: build
    agent: coder
    task: Add CSV export to the report command.
  - id: test
    agent: reviewer
    after: build
    task: Test it. List every fault that you find.
  - id: fix
    agent: coder
    after: test
    task: Fix these faults.
    review: true
