"""The indexer of DeepSeek-V4: from its queries to the slots that ratio 4 attends to."""
