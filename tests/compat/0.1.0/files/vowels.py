from rainbow_padding.data.tasks.task import Item, Task


class Vowels(Task):
    gen_length = 8

    def read(self, split):
        return [Item(f"{split} {'!' * n}", None) for n in range(12)]

    def grade(self, item, text):
        return {"correct": "e" in text}

    def reward_parts(self, item, text):
        return {"vowels": sum(map(text.count, "aeiou")) / 8, "length": len(text) / 32}
