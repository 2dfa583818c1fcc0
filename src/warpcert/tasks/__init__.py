"""What can be asked of a model on a dataset. Each is a `Task`."""

from warpcert.tasks.attack import FindAttacks
from warpcert.tasks.certify import Certify
from warpcert.tasks.task import Task
from warpcert.tasks.verify import Verify

__all__ = ["Certify", "FindAttacks", "Task", "Verify"]
