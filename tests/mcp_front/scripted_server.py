"""A server that answers as a JSON file says. It reads the file for each request, so a test can change its mind.

The file maps a method, or "METHOD CURSOR", to a result or to one of the words in the `match` below.
"""

import json
import sys
import time
from pathlib import Path

script = Path(sys.argv[1])


def planned(request):
    cursor = request.get("params", {}).get("cursor")
    plan = json.loads(script.read_text())
    return plan.get(f"{request['method']} {cursor}", plan.get(request["method"], "unknown"))


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


for request in map(json.loads, sys.stdin):
    if "method" not in request or "id" not in request:
        with script.with_suffix(".heard").open("a") as heard:
            print(json.dumps(request), file=heard)
        if request.get("method") == "notifications/roots/list_changed":
            send(id="roots", method="roots/list")
        continue
    while planned(request) == "wait":
        time.sleep(0.02)
    match planned(request):
        case "ignore":
            pass
        case "exit":
            sys.exit(1)
        case "unknown":
            send(id=request["id"], error={"code": -32601, "message": "Method not found"})
        case "fail":
            send(id=request["id"], error={"code": -32603, "message": "The database is locked."})
        case "endless":
            send(id=request["id"], result={"prompts": [{"name": "again"}], "nextCursor": str(request["id"])})
        case {"before": list(lines), "result": result}:
            sys.stdout.buffer.write("".join(f"{line}\n" for line in lines).encode("latin-1"))
            send(id=request["id"], result=result)
        case {"error": error}:
            send(id=request["id"], error=error)
        case result:
            send(id=request["id"], result=result)
