"""Files, datasets, resampling and frames."""

from warpcert.data.cloud import Cloud, Frame, as_cloud
from warpcert.data.dataset import Dataset
from warpcert.data.loading import load_cloud, load_dataset

__all__ = ["Cloud", "Dataset", "Frame", "as_cloud", "load_cloud", "load_dataset"]
