"""What a client may ask of the server. docs/serving.md lists these."""

MAX_BODY_BYTES = 2 * 2**20
LARGE_BODY_BYTES = 2**16  # larger ones are read one at a time
MAX_CHOICES = 128  # prompts times n
MAX_LOGPROBS = 20  # alternatives at one position
MAX_LOGPROBS_IN_ALL = 1_000_000  # in one answer, which is held in memory
MAX_STOPS = 16  # strings, and as many token ids
MAX_STOP_LENGTH = 256
MAX_QUEUED = 1024  # choices that are waiting, running or not yet sent

# An event costs the loop far more than a token costs the engine, and both need the GIL. Past this
# rate, over all streams, an event carries several tokens.
EVENTS_PER_SECOND = 4000
GRACE_SECONDS = 5  # for the answers under way when the server is told to stop
