"""DeepSeek-V3.2 and GLM, which stock serves with its "dsa" backend."""
