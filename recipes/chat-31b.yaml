# Non-thinking data on 31B. Each answer follows the untrained empty thought channel that a server adds.
extends: 31b
data: data/chat.jsonl
output: runs/chat-31b
format: {thinking: "off"}
