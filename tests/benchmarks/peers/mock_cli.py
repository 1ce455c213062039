"""The agent for CAO's `mock_cli` provider. It reads input and records turns like the fake agent.

CAO infers an agent's state from its output, and would always classify the fake agent as idle.
"""

import json
import sys
import time

from teamlog.tools.fake.terminal import PASTE_KEY, Terminal


def main(transcript_path, script):
    def append_record(record_type):
        timestamp = time.time()
        with open(transcript_path, "a") as file:
            file.write(json.dumps({"type": record_type, "at": timestamp}) + "\n")

    terminal = Terminal()
    input_text = ""
    print("❯ ", end="", flush=True)
    while True:
        for key, text in terminal.read_keys():
            if key == PASTE_KEY:
                input_text += text
            elif key == "Enter" and input_text:
                append_record("user")
                print("working", end="\r\n", flush=True)
                matching_rules = (rule for rule in script["rules"] if rule["match"] in input_text)
                time.sleep(next(matching_rules, script)["turn_ms"] / 1000)
                print("> MOCK: done\r\n❯ ", end="", flush=True)
                append_record("system")
                input_text = ""


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
