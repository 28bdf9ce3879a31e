"""Reports on one model or several: what they measure, their sentences and their pages."""
