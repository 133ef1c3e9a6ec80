"""Archives, atomic file writes and captured user code."""
