"""A task: rainbow rl --task task.py:Double"""

from rainbow_padding.data.tasks.task import Item, Task


class Double(Task):
    gen_length = 8

    def read(self, split):
        return [Item(f"Double {n}", str(2 * n)) for n in (range(20) if split == "test" else range(20, 500))]

    def grade(self, item, text):
        return {"correct": text.strip() == item.ground_truth}
