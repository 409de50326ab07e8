"""Writes the data of the default run and the small recipes. Every row is made up, from the lists below."""

import csv
import json
import random
from itertools import product
from pathlib import Path

HERE = Path(__file__).parent
NAMES = [
    "Ada",
    "Bram",
    "Chloe",
    "Dev",
    "Elif",
    "Farah",
    "Gus",
    "Hana",
    "Ivo",
    "Jun",
    "Kofi",
    "Lena",
    "Milo",
    "Nora",
    "Omar",
    "Pia",
    "Raj",
    "Sofia",
    "Theo",
    "Uma",
]
ITEMS = [
    "lamps",
    "mugs",
    "chairs",
    "pens",
    "kites",
    "rugs",
    "clocks",
    "plates",
    "towels",
    "candles",
    "baskets",
    "pillows",
]
CITIES = ["Oslo", "Lima", "Cairo", "Delhi", "Porto", "Kyoto", "Quito", "Accra", "Perth", "Turin", "Dublin", "Hanoi"]
COUNTS = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7, "eight": 8, "nine": 9, "a dozen": 12}
SENTENCES = [
    "{name} from {city} ordered {count} {item}.",
    "Please send {count} {item} to {name} in {city}.",
    "{name} needs {count} {item} shipped to {city}.",
    "Ship to {city}: {count} {item}, for {name}.",
]
# Only the preference pairs hold orders that change, so that DPO has something of its own to teach.
CORRECTIONS = [
    "{name} from {city} ordered {count} {item}, not {old}.",
    "{name} wanted {old} {item} in {city}, but now wants {count}.",
    "Send {old} {item} to {name} in {city}. Sorry, make that {count}.",
    "{name} in {city} asked for {count} {item} instead of {old}.",
]
FAULTS = ["never arrived", "arrived broken", "got lost", "were left outside"]
KIND = ["Sorry! We will send new ones.", "We apologise, and will refund you.", "Thank you, we will fix it today."]
CURT = ["Not our problem.", "Read the terms again.", "We do not care.", "Ask someone else about it.", "Buy more, then."]
QUIZ = [
    ("Which planet is closest to the Sun?", "Mercury", "Venus", "Mars", "Neptune"),
    ("What do bees make?", "Honey", "Milk", "Silk", "Wool"),
    ("How many legs does a spider have?", "Eight", "Six", "Four", "Ten"),
    ("Which gas do plants take in to grow?", "Carbon dioxide", "Helium", "Neon", "Argon"),
    ("What is frozen water called?", "Ice", "Steam", "Fog", "Dew"),
    ("Which ocean is the largest?", "Pacific", "Atlantic", "Indian", "Arctic"),
    ("Which organ pumps blood?", "Heart", "Liver", "Lung", "Kidney"),
    ("What is the capital of Japan?", "Tokyo", "Seoul", "Beijing", "Bangkok"),
    ("How many sides does a triangle have?", "Three", "Four", "Five", "Six"),
    ("Which metal is liquid at room temperature?", "Mercury", "Iron", "Copper", "Zinc"),
    ("Which animal is a mammal?", "Whale", "Shark", "Trout", "Octopus"),
    ("On which continent is Kenya?", "Africa", "Asia", "Europe", "Australia"),
]


def order(rng: random.Random, sentences: list[str]) -> tuple[str, str, str]:
    """A sentence, its JSON, and the JSON with the count that no longer holds."""
    name, item, city = rng.choice(NAMES), rng.choice(ITEMS), rng.choice(CITIES)
    count, old = rng.sample(sorted(COUNTS), 2)
    right, wrong = (json.dumps({"name": name, "item": item, "count": COUNTS[n], "city": city}) for n in (count, old))
    return rng.choice(sentences).format(name=name, item=item, city=city, count=count, old=old), right, wrong


def write(name: str, rows: list[dict[str, object]]) -> None:
    (HERE / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_orders() -> None:
    rng = random.Random(0)
    plain = list({row[0]: row for row in (order(rng, SENTENCES) for _ in range(400))}.values())
    changed = list({row[0]: row for row in (order(rng, CORRECTIONS) for _ in range(400))}.values())
    write("orders.jsonl", [{"sentence": text, "completion": right} for text, right, _ in plain[:256]])
    write("corrections.jsonl", [{"sentence": text, "chosen": a, "rejected": b} for text, a, b in changed[:256]])
    write("new_orders.jsonl", [{"sentence": text, "answer": right} for text, right, _ in plain[-30:] + changed[-30:]])
    with (HERE / "quiz.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        for question, *choices in QUIZ:
            shuffled = rng.sample(choices, 4)
            writer.writerow([question, *shuffled, "ABCD"[shuffled.index(choices[0])]])


def write_sums() -> None:
    rows = [
        (f"{name} has {a} {item} and gets {b} more. How many {item} does {name} have now?", a + b)
        for name, item, a, b in product(NAMES[:4], ITEMS[:2], range(2, 10), range(2, 10))
    ]
    with (HERE / "sums.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([("question", "answer"), *random.Random(0).sample(rows, 352)])


def write_complaints() -> None:
    rng = random.Random(0)
    prompts = [f"My {item} {fault} in {city}." for item, fault, city in product(ITEMS, FAULTS, CITIES)]
    rng.shuffle(prompts)
    write("replies.jsonl", [{"prompt": text, "completion": rng.choice(KIND + CURT)} for text in prompts[:128]])
    pairs = [{"prompt": text, "chosen": rng.choice(KIND), "rejected": rng.choice(CURT)} for text in prompts[128:224]]
    write("reply_pairs.jsonl", pairs)
    write("complaints.jsonl", [{"prompt": text} for text in prompts[224:480]])


if __name__ == "__main__":
    write_orders()
    write_sums()
    write_complaints()
