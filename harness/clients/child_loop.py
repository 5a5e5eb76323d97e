"""The program of a `Child`: it answers each JSON line with the result of one method of the worker.

Like the workers, it imports nothing from specparity.
"""

import json
import os
import runpy
import sys


def main(script: str, name: str) -> None:
    # Whatever a library prints must not be taken for a reply.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    worker = runpy.run_path(script)[name]()
    for line in sys.stdin:
        method, arguments = json.loads(line)
        try:
            reply = {"result": getattr(worker, method)(**arguments)}
        except Exception as error:
            reply = {"error": f"{method} raised {type(error).__name__}: {' '.join(str(error).split())[:300]}"}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
