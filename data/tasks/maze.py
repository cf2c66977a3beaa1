"""The second embedded task asks for a way through a maze, which a miniature model finds only some of the time.

    From e to k: c-e h-k a-c c-h a-p ...
    e c h k

A maze is a tree of 20 rooms, so every prompt has the same length. The direct way has 3 to 13 rooms, and only walking
it tells how many. At a fork, a model that cannot see to the end of a branch is unsure.
"""

import random
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from string import ascii_lowercase
from typing import Any, Literal, NamedTuple

from rainbow_padding.data.tasks.reading import QUESTION_COLUMNS, read_items
from rainbow_padding.data.tasks.task import Grade, Item, Task

ROOMS = ascii_lowercase[:20]
DOORS_ON_THE_WAY = range(2, 13)
MAX_ROOMS = 24
"""An answer may name this many rooms. Detours are allowed, but a tour of the whole maze would take 39."""
SHARE_THAT_DEEPENS = 0.6
TEST_SIZE = 512
TRAINING_SIZE = 40_000
_QUESTION = re.compile(r"From ([a-z]) to ([a-z]):((?: [a-z]-[a-z])+)")


class Map(NamedTuple):
    start: str
    goal: str
    doors: list[tuple[str, str]]

    @classmethod
    def of(cls, question: str) -> "Map":
        if not (match := isinstance(question, str) and _QUESTION.fullmatch(question.strip())):
            raise ValueError(f"{question!r:.80} is not a maze such as 'From a to c: a-b b-c'")
        return cls(match[1], match[2], [(door[0], door[2]) for door in match[3].split()])

    @property
    def question(self) -> str:
        return f"From {self.start} to {self.goal}:" + "".join(f" {a}-{b}" for a, b in self.doors)

    def neighbours(self) -> dict[str, list[str]]:
        neighbours = defaultdict(list)
        for a, b in self.doors:
            neighbours[a].append(b)
            neighbours[b].append(a)
        return neighbours

    def ways(self) -> dict[str, list[str]]:
        """Return the shortest way from the start to each room."""
        neighbours = self.neighbours()
        ways = {self.start: [self.start]}
        reached = [self.start]
        for room in reached:
            for other in neighbours[room]:
                if other not in ways:
                    ways[other] = [*ways[room], other]
                    reached.append(other)
        return ways

    def is_solved_by(self, rooms: list[str]) -> bool:
        neighbours = self.neighbours()
        has_ends = rooms[:1] == [self.start] and rooms[-1] == self.goal and len(rooms) <= MAX_ROOMS
        return has_ends and all(b in neighbours[a] for a, b in pairwise(rooms))


class Maze(Task):
    name = "maze"
    gen_length = 32

    def read(self, split: Literal["train", "test"]) -> Iterable[Item]:
        if items := read_items(self.settings, split, [QUESTION_COLUMNS], self.item):
            return items
        drawn = islice(mazes(random.Random(split)), TEST_SIZE if split == "test" else TRAINING_SIZE)
        return (self.item(maze.question) for maze in drawn)

    def item(self, question: str, ground_truth: Any = None) -> Item:
        maze = Map.of(question)
        if not (way := maze.ways().get(maze.goal)):
            raise ValueError(f"{question!r:.80} has no way to its goal")
        return Item(question, " ".join(way))

    def grade(self, item: Item, text: str) -> Grade:
        is_correct = Map.of(item.question).is_solved_by(text.split())
        return {"correct": is_correct, "extracted": text.strip() or None}


def draw_doors(rng: random.Random, size: int = len(ROOMS)) -> list[tuple[str, str]]:
    """Draw a corridor, which at full size is long enough for every way, and branches from it."""
    rooms = rng.sample(ROOMS, size)
    corridor = (max(DOORS_ON_THE_WAY) + 1) * size // len(ROOMS)
    doors = [*pairwise(rooms[:corridor])]
    for count in range(corridor, size):
        deepens = count > corridor and rng.random() < SHARE_THAT_DEEPENS
        doors.append((rooms[count - 1 if deepens else rng.randrange(count)], rooms[count]))
    return [(min(door), max(door)) for door in rng.sample(doors, len(doors))]


def mazes(rng: random.Random) -> Iterator[Map]:
    """Yield mazes without end. The length of the way is drawn evenly, and apart from the doors."""
    while True:
        doors = draw_doors(rng)
        length = rng.choice(DOORS_ON_THE_WAY) + 1
        for start in rng.sample(ROOMS, len(ROOMS)):
            if goals := [room for room, way in Map(start, start, doors).ways().items() if len(way) == length]:
                yield Map(start, rng.choice(goals), doors)
                break


def stroll(rng: random.Random, size: int = len(ROOMS)) -> tuple[str, str]:
    """Draw a question and an answer for pre-training: an aimless walk whose last room is made the goal."""
    doors = draw_doors(rng, size)
    maze = Map(rng.choice(rng.choice(doors)), "", doors)
    neighbours = maze.neighbours()
    rooms = [maze.start]
    for _ in range(rng.randint(2, 18)):  # it turns back only at a dead end
        onward = [room for room in neighbours[rooms[-1]] if [room] != rooms[-2:-1]]
        rooms.append(rng.choice(onward or neighbours[rooms[-1]]))
    if rooms[-1] == maze.start:
        rooms.pop()
    return maze._replace(goal=rooms[-1]).question, " ".join(rooms)
