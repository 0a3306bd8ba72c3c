"""English text for load tests: sentences put together at random, so that no two prompts share a prefix."""

import random

_OPENINGS = (
    "Early on Monday|After the storm|For the third year running|Without telling anyone|Just before dawn|"
    "Against all advice|During the long winter|To save money|At the end of the harvest|Last spring|"
    "Once the road had opened|With some reluctance|In the heat of the afternoon|By a stroke of luck|"
    "When the market closed|Soon after the wedding|While the town slept|As the contract required|"
    "On a quiet Sunday|Despite the rain|Within a week|Much to our surprise|Before the election|Years later"
)
_SUBJECTS = (
    "the harbour master|a retired teacher|our youngest engineer|the village baker|an impatient customer|"
    "the night nurse|a family from the coast|the museum's director|my neighbour|the new accountant|"
    "a travelling musician|the football coach|two students|the ferry captain|a careful gardener|"
    "the city council|her older brother|a local reporter|the hotel cook|an old shepherd"
)
_DEEDS = (
    "repaired the wooden bridge|wrote a long letter to the bank|planted forty apple trees|"
    "sold the last of the honey|measured the depth of the river|translated a book of poems|"
    "painted the station a bright green|borrowed a ladder and a lamp|counted the birds on the lake|"
    "opened a small workshop|found a map of the old mine|cooked dinner for thirty guests|"
    "cancelled the order for new windows|taught the children to swim|moved the library upstairs|"
    "tested a cheaper kind of battery|photographed every house in the street|rebuilt the garden wall|"
    "asked for a second opinion|carried the piano across the square|kept a diary of the weather|"
    "designed a better water pump"
)
_ENDINGS = (
    "although nobody had asked for it|and the result was better than expected|because prices were rising|"
    "which took far longer than planned|but the neighbours were not pleased|and then went home to sleep|"
    "so that the work could go on|while the others argued about the cost|and has regretted it ever since|"
    "as the newspaper later reported|even though the tools were worn out|and everyone found it a delight|"
    "before the money ran out|which turned out to be a terrible mistake|with help from a few friends|"
    "and nothing more was said about it|until it grew too dark to see|for reasons that are still unclear"
)
_PARTS = [choices.split("|") for choices in (_OPENINGS, _SUBJECTS, _DEEDS, _ENDINGS)]


def sentence(draw: random.Random) -> str:
    opening, subject, deed, ending = map(draw.choice, _PARTS)
    return f"{opening}, {subject} {deed}, {ending}."


def passage(draw: random.Random, words: int) -> str:
    """Exactly `words` words. Most tokenizers make about 1.2 tokens of each."""
    text: list[str] = []
    while len(text) < words:
        text += sentence(draw).split()
    return " ".join(text[:words])
