# Chat on E2B. Use your own file with: gemma4-ft train chat data=train.jsonl
extends: e2b
data: data/chat.jsonl
output: runs/chat
