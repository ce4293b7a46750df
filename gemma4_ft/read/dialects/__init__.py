"""One module for each way of writing a conversation. Each tells a `Draft` what the record says, in order."""
