"""The indexer of DeepSeek-V4.1: from its queries to the slots that ratios 1 and 2 attend to."""
