"""Prints requests for a chat model, one on each line. A drafter trains on its replies: see docs/pretrained.md."""

import itertools
import random

TEMPLATES = [
    "Explain {topic} to {reader}.",
    "What should {reader} know about {topic}?",
    "Write a short story about {reader} and {topic}.",
    "Give me some practical tips on {topic}.",
    "Write an email to {reader} about {topic}.",
    "What are the benefits and the drawbacks of {topic}?",
    "Describe the history of {topic}.",
    "I am {reader} and I am worried about {topic}. What can I do?",
    "What does {topic} have in common with {other}?",
    "Why do people care about {topic}?",
    "Write the opening of an essay on {topic}.",
    "How can I get started with {topic}?",
]
READERS = [
    "a child", "a student", "a teacher", "a new manager", "a doctor", "a farmer", "a tourist", "an old friend",
    "a parent", "an engineer", "a customer", "an artist",
]  # fmt: skip
TOPICS = """
acting, advertising, ageing, air travel, algebra, ancient Egypt, architecture, artificial intelligence, astronomy,
baking, banking, basketball, beekeeping, bird watching, black holes, board games, bridges, budgeting, camping, cars,
chemistry, chess, city life, classical music, climate change, coffee, computer security, coral reefs, cycling, dancing,
databases, democracy, deserts, dinosaurs, dog training, drawing, earthquakes, economics, electricity, evolution,
exercise, fashion, film making, first aid, fishing, football, forests, friendship, gardening, genetics, geometry,
gravity, healthy eating, higher education, hiking, home repair, human rights, inflation, insurance, international trade,
investing, jazz, job interviews, journalism, language learning, leadership, libraries, machine learning, marketing,
medicine, meditation, memory, mental health, mountains, museums, mythology, nuclear power, nutrition, online shopping,
painting, parenting, philosophy, photography, poetry, politics, pollution, privacy, programming, psychology,
public speaking, public transport, reading, recycling, religion, remote work, rivers, robots, running, sailing, sleep,
small business, social media, solar energy, space travel, statistics, stress, swimming, taxes, teamwork, the brain,
the internet, the law, the Middle Ages, the ocean, the Renaissance, the Roman Empire, time management, vaccination,
video games, volcanoes, volunteering, war, weather, wildlife, writing, yoga
"""

if __name__ == "__main__":  # templates with topics, drawn at random, and no such pair twice
    rng = random.Random(0)
    topics = [topic.strip() for topic in TOPICS.split(",")]
    requests = []
    for template, topic in itertools.product(TEMPLATES, topics):
        requests.append(template.format(topic=topic, other=rng.choice(topics), reader=rng.choice(READERS)))
    rng.shuffle(requests)
    print("\n".join(requests[:1024]))
