"""Files, datasets, resampling and frames."""
