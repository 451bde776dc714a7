"""DeepSeek-V3.2, GLM, Hy4 and GigaChat4, which stock serves with its "dsa" backend."""
