"""The C compiler under Wine: relay.py FOLDER ARGUMENTS. It has wine.py run them, since it could not wait for that."""

import json
import os
import sys
import time
from pathlib import Path

(draft := Path(sys.argv[1], os.urandom(8).hex())).write_text(json.dumps(sys.argv[2:]))
draft.rename(draft.with_suffix(".request"))
while not (answer := draft.with_suffix(".answer")).exists():
    time.sleep(0.02)
status, output, errors = json.loads(answer.read_bytes())
sys.stdout.buffer.write(output.encode())
sys.stderr.buffer.write(errors.encode())
sys.exit(status)
