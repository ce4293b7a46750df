# Tool calling. Calls and answers are trained, results are not.
extends: e2b
data:
  - path: data/tools.jsonl
    format: {tools: data/harbour-tools.json} # declarations for records that have none
output: runs/tools
