"""One module per stage: its plan and its build. Heavy imports are inside functions, so a cache hit is fast."""
