"""The report on one model: what it measures, its sentences and its page."""
