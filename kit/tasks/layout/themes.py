"""Copy, palettes and goals for generated pages. Every name and event is made up."""

from __future__ import annotations

from typing import NamedTuple


class Theme(NamedTuple):
    scene: str
    brand: str
    mastheads: tuple[str, ...]
    titles: tuple[str, ...]
    lines: tuple[str, ...]
    stories: tuple[str, ...]


def _theme(scene: str, brand: str, *lists: str) -> Theme:
    return Theme(scene, brand, *(tuple(items.split("|")) for items in lists))


THEMES = (
    _theme(
        "hills",
        "Ridge",
        "Summit|Altitude|Outpost",
        "Into the Hills|High Trail Weekend|Above the Clouds|The Long Walk North",
        "Three days of ridges, lakes and campfires|Guided walks for every pair of boots"
        "|Sunrise starts and slow evenings",
        "Ten quiet peaks|Pack half as much|A night in the hut|Maps we love|The last glacier",
    ),
    _theme(
        "waves",
        "Tide",
        "Offshore|Harbour|Current",
        "Harbour Days|Summer Regatta|Salt and Sail|Open Water Festival",
        "Boats, music and supper by the sea|Races from dawn until the tide turns"
        "|A weekend on the water for everyone",
        "Learn to sail|Island by island|Cold water calls|The boat builders|Reading the wind",
    ),
    _theme(
        "city",
        "Metro",
        "Skyline|Avenue|Borough",
        "City After Dark|Open House Night|Rooftop Cinema|The Midnight Market",
        "Forty doors that are usually locked|Films, food and views until late"
        "|See your streets in a new light",
        "Towers of timber|The night shift|Streets for play|Small flats, big ideas|Lost stations",
    ),
    _theme(
        "records",
        "Tempo",
        "Groove|Reverb|Encore",
        "Late Night Jazz|The Vinyl Fair|Sound of Summer|Bass and Brass",
        "Twelve bands on three small stages|Rare pressings and live sets all day"
        "|Bring a friend and your dancing shoes",
        "Albums of the year|Back to tape|Inside the studio|The new brass|Songs for the road",
    ),
    _theme(
        "garden",
        "Sprout",
        "Bloom|Harvest|Meadow",
        "Spring Plant Fair|Grow Your Own|The Flower Show|Gardens in Bloom",
        "Seeds, cuttings and advice from growers|Workshops for balconies and back yards"
        "|Five acres of colour and scent",
        "Sow it now|Bees welcome|A wilder lawn|Shade that shines|Tulips in pots",
    ),
    _theme(
        "space",
        "Orbit",
        "Cosmos|Zenith|Parallax",
        "Night of Stars|Journey to Saturn|Dark Sky Week|Worlds Beyond Ours",
        "Telescopes, talks and hot chocolate|A tour of the planets under the dome"
        "|Look up with us after sunset",
        "Moons of ice|Your first telescope|Chasing comets|Life on Mars?|How stars end",
    ),
)

CALLS = {
    "sell tickets": ("Get tickets", "Book now", "Buy a pass"),
    "draw a crowd": ("Join us", "Come along", "Save the date"),
    "win members": ("Sign up", "Join today", "Be a member"),
    "raise funds": ("Give today", "Lend a hand", "Chip in"),
}
BADGES = ("Free\nentry", "New\ndates", "Last\nweek", "All\nages", "May\n12", "June\n21", "Oct\n04")
PRICES = ("Only\n$9", "From\n$12", "Just\n$15", "Save\n20%", "Two for\n$25")
DETAILS = (
    "Saturday and Sunday, 10 till late. Meet at the old town hall.",
    "Every Friday in June from 6 pm. Children come free.",
    "Doors open at noon, rain or shine. Step-free throughout.",
)
TEASERS = ("Plus: 20 pages of ideas", "Inside: the summer guide", "Free map with this issue")
SPONSORS = ("Town Arts · Radio Nine · Corner Bakery", "North Library · Daily Post · Mill Cafe")

# A style's type, and its palettes: paper, ink, accent, second and light.
STYLES = {
    "bold": (
        "sans-serif",
        (
            "#14213d #ffffff #fca311 #3d6cb9 #ffe3b0",
            "#ffd23f #1b1b2f #d62839 #27476e #fff4d1",
            "#2b1b3d #fff4ea #ff6b6b #6c4ab6 #ffd9a0",
        ),
    ),
    "calm": (
        "serif",
        (
            "#f6f1e7 #24352f #b8502f #4f7c6b #f0d5a8",
            "#eef3f6 #1d3247 #c4503c #4a7fa5 #f7dfc0",
            "#12312b #f4efe1 #e9b44c #3f8068 #f3e3b8",
        ),
    ),
    "playful": (
        "sans-serif",
        (
            "#fff0ec #33224a #d93069 #2a9d9a #ffd98e",
            "#e3f6f1 #173753 #d9480f #3a86c8 #ffe8a3",
        ),
    ),
    "retro": (
        "serif",
        (
            "#f3e2c0 #3b2418 #bc3f1d #2f6f73 #f2bf6b",
            "#3a1f1d #f8e9cf #f08a3c #2e7d78 #f6d79b",
        ),
    ),
}

# Only the `unseen` split has these.
UNSEEN_STYLES = ("retro",)
UNSEEN_GOALS = ("raise funds",)
