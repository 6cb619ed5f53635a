"""From the user's files to token ids: readers, the layouts of rows, chats, tool calls and the tokenizer.
The order of the rows depends on the seed alone."""
