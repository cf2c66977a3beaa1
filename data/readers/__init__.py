"""Read users' files as rows, chats and prompts."""
