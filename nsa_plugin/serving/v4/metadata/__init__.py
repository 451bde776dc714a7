"""What DeepSeek-V4 launches around its graphs: replay metadata, and clearing rejected drafts."""
