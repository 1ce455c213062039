"""For a longer search: pytest tests/fuzz --hypothesis-profile thorough"""

from hypothesis import settings

settings.register_profile("thorough", max_examples=1000, deadline=None, database=None)
