"""A card's metadata on the Hugging Face Hub: whether the Hub accepts it, and the licence that a repo already has."""

from typing import Any

from huggingface_hub import RepoCard, constants, get_session
from huggingface_hub.errors import BadRequestError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status
from yaml import YAMLError

LICENCE_KEYS = ("license", "license_name", "license_link")
# Those of the keys that a card has, with their values.
Licence = dict[str, Any]


def objection(card: str, repo_type: str) -> str | None:
    """Why the Hub would refuse a commit with this card. `RepoCard.validate` would ask without the user's token."""
    question = {"content": card, "repoType": repo_type}
    url, timeout = f"{constants.ENDPOINT}/api/validate-yaml", constants.DEFAULT_REQUEST_TIMEOUT
    answer = get_session().post(url, json=question, headers=build_hf_headers(), timeout=timeout)
    try:
        hf_raise_for_status(answer)
    except BadRequestError as error:
        return " ".join((error.server_message or "It gave no reason").split()).rstrip(".")
    return None


def licence_of(card: bytes) -> tuple[Licence, bool]:
    """A card's licence, and whether it says nothing else, like the one that the Hub's form puts in a new repo."""
    try:
        parsed = RepoCard(card.decode())
    except (YAMLError, ValueError, TypeError):
        return {}, False
    fields = parsed.data.to_dict()
    licence = {key: fields[key] for key in LICENCE_KEYS if key in fields}
    return licence, licence == fields and not parsed.text.strip()


def with_licence(card: str, licence: Licence) -> str:
    parsed = RepoCard(card)
    for key, value in licence.items():
        parsed.data[key] = value
    return str(parsed)
