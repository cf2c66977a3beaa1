"""Users' files as rows, chats and prompts."""
