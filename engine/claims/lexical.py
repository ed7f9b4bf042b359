"""The lexical verifier, which measures groundedness without a model.

Each sentence of the answer is a claim, and is compared with the context sentence that shares most
of its terms.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise, takewhile

from engine.claims import lexicon
from engine.claims.claim import Claim, ClaimVerdict
from engine.claims.lexicon import CONVERSATIONAL_WORDS, COURTESY_WORDS
from engine.claims.tokenizer import (
    FIRST_PERSON_KEY,
    Term,
    extract_statement,
    get_stem,
    split_sentences,
    tokenize_sentence,
)
from engine.core.text import to_word_set
from engine.detectors.language import detect_foreign_language

# Limits per claim: index entries read (rarest terms first) and candidate sentences compared.
_MAX_POSTINGS = 200
_MAX_CANDIDATES = 6
_NEIGHBOUR_DISTANCE = 2
_ANTONYMS_BY_STEM: dict[str, set[str]] = defaultdict(set)
for _word, _antonym in lexicon.ANTONYMS:
    _ANTONYMS_BY_STEM[get_stem(_word)].add(get_stem(_antonym))
    _ANTONYMS_BY_STEM[get_stem(_antonym)].add(get_stem(_word))

Adjacency = tuple[str, str]

# Minimum ratios of a claim's terms that its evidence must contain.
_MIN_SUPPORTED_COVERAGE = 0.8
_MIN_RELATED_COVERAGE = 0.6

# Languages whose negations `tokenize_sentence` recognises, then the dialects that short texts in
# them are misclassified as.
_READABLE_LANGUAGES = to_word_set("""
    ar da de es fr hi it ja nl nn no pt ru sv th zh
    af an ary arz ca ext gl lb lij oc vec wuu yue
""")
_YES_OR_NO = re.compile(r"(?i)\W*(?:yes|yeah|yep|no|nope|correct)\b(?! problem| worries)")


@dataclass(slots=True)
class _Sentence:
    position: int
    chunk: int
    start: int
    end: int
    terms: list[Term]
    keys: set[str]
    # The keys of the nearest preceding heading.
    heading_keys: set[str]


def _iter_features(terms: list[Term]) -> Iterator[str]:
    """Yield unigrams and bigrams. Bigrams identify a sentence whose words are all common."""
    yield from (term.key for term in terms)
    yield from (f"{first.key} {second.key}" for first, second in pairwise(terms))


def _is_heading(text: str, start: int, end: int) -> bool:
    if end - start > 80 or text[end : end + 1] not in ("\r", "\n"):
        return False
    has_marker = text.endswith("# ", 0, start) or text[end - 1] in ":*"
    return has_marker or (start == 0 and text[end - 1].isalnum())


class _SentenceIndex:
    """An inverted index that finds a claim's context sentences in bounded time."""

    def __init__(self, chunks: list[str], claims: Iterable[list[Term]]) -> None:
        claim_features = {feature for claim in claims for feature in _iter_features(claim)}
        self._sentences: list[_Sentence] = []
        self._postings: dict[str, list[int]] = defaultdict(list)
        for chunk, text in enumerate(chunks):
            heading_keys: set[str] = set()
            for start, end in split_sentences(text):
                terms, position = tokenize_sentence(text[start:end]), len(self._sentences)
                if not terms:
                    continue
                keys = _get_keys(terms)
                self._sentences.append(
                    _Sentence(position, chunk, start, end, terms, keys, heading_keys)
                )
                if _is_heading(text, start, end):
                    heading_keys = keys
                for feature in claim_features.intersection(_iter_features(terms)):
                    self._postings[feature].append(position)

    def find_candidates(self, claim: list[Term]) -> list[_Sentence]:
        """Return the sentences most similar to `claim`, in descending order of overlap."""
        features = dict.fromkeys(_iter_features(claim))
        votes: Counter[int] = Counter()
        remaining_count = _MAX_POSTINGS
        for postings in sorted((self._postings.get(feature, []) for feature in features), key=len):
            votes.update(postings[:remaining_count])
            remaining_count -= len(postings)
            if remaining_count <= 0:
                break
        keys = _get_keys(claim)
        sentences = [
            self._sentences[position] for position, _ in votes.most_common(4 * _MAX_CANDIDATES)
        ]
        return sorted(sentences, key=lambda sentence: -len(keys & sentence.keys))[:_MAX_CANDIDATES]

    def get_neighbours(self, sentence: _Sentence) -> list[_Sentence]:
        """Return the neighbours of `sentence` in the same chunk, nearest first."""
        position = sentence.position
        window = self._sentences[
            max(0, position - _NEIGHBOUR_DISTANCE) : position + _NEIGHBOUR_DISTANCE + 1
        ]
        neighbours = (
            neighbour
            for neighbour in window
            if neighbour.chunk == sentence.chunk and neighbour is not sentence
        )
        return sorted(neighbours, key=lambda other: abs(other.position - position))


def _split_clauses(terms: list[Term]) -> list[list[Term]]:
    grouped: dict[int, list[Term]] = defaultdict(list)
    for term in terms:
        grouped[term.clause].append(term)
    return list(grouped.values())


def _get_keys(terms: list[Term]) -> set[str]:
    return {term.key for term in terms}


class _TermSequence:
    """The terms of a claim or a context sentence, indexed for comparison."""

    def __init__(self, terms: list[Term]) -> None:
        self.terms = terms
        self.keys = _get_keys(terms)
        self.clauses = _split_clauses(terms)
        self.negated_keys = {term.key for term in terms if term.is_negated}
        self.negated_clause_keys = {
            term.key
            for clause in self.clauses
            if any(term.is_negated for term in clause)
            for term in clause
        }
        self.always_negated_keys = self.negated_keys - {
            term.key for term in terms if not term.is_negated
        }
        # For each key, the keys that it precedes and follows.
        self.adjacencies: dict[str, set[Adjacency]] = defaultdict(set)
        for before, after in pairwise(terms):
            self.adjacencies[before.key].add(("before", after.key))
            self.adjacencies[after.key].add(("after", before.key))

    def find_substitutes(self, claim: _TermSequence, term: Term) -> list[Term]:
        """Return the terms absent from `claim` that occupy the position of `term` in it."""
        adjacencies = claim.adjacencies[term.key]
        return [
            candidate
            for candidate in self.terms
            if candidate.key not in claim.keys and adjacencies & self.adjacencies[candidate.key]
        ]


def _has_contradiction(claim: _TermSequence, source: _TermSequence, missing: set[str]) -> bool:
    """Return whether `source` contradicts `claim`. `missing` holds the unsupported keys."""
    return (
        _has_negation_conflict(claim, source)
        or _has_negation_conflict(source, claim)
        or any(_has_antonym(term, claim, source) for term in claim.terms)
        or _has_unit_conflict(claim, source)
        or any(_has_misattributed_number(clause, claim, source) for clause in claim.clauses)
        or any(_has_substitute(term, claim, source) for term in claim.terms if term.key in missing)
    )


def _has_negation_conflict(negating: _TermSequence, other: _TermSequence) -> bool:
    """Return whether `negating` always negates a term that `other` states without negation."""
    return bool(negating.always_negated_keys & (other.keys - other.negated_clause_keys))


def _has_antonym(term: Term, claim: _TermSequence, source: _TermSequence) -> bool:
    """Return whether `source` has an antonym of `term` that no negation cancels."""
    return (
        term.key in _ANTONYMS_BY_STEM
        and term.key not in source.keys
        and not _ANTONYMS_BY_STEM[term.key].isdisjoint(source.keys - claim.keys)
        and bool(claim.negated_keys) == bool(source.negated_keys)
    )


def _has_mixed_rows(claim: _TermSequence, first_row: list[Term], second_row: list[Term]) -> bool:
    """Return whether a clause combines terms of two parallel rows, as of a price table."""
    structure = [(term.is_number, term.unit) for term in first_row]
    if structure != [(term.is_number, term.unit) for term in second_row] or not any(
        term.is_number for term in first_row
    ):
        return False
    first_keys, second_keys = _get_keys(first_row), _get_keys(second_row)
    return any(
        keys & (first_keys - second_keys) and keys & (second_keys - first_keys)
        for keys in map(_get_keys, claim.clauses)
    )


def _has_unit_conflict(claim: _TermSequence, source: _TermSequence) -> bool:
    units: dict[str, set[str | None]] = defaultdict(set)
    for term in source.terms:
        if term.is_number:
            units[term.key].add(term.unit)
    # A unitless number in the source can have any unit that no other number there has.
    used_units = {unit for key in units.keys() - claim.keys for unit in units[key]}
    return any(
        term.unit not in units[term.key]
        and (None not in units[term.key] or term.unit in used_units)
        for term in claim.terms
        if term.unit and term.key in units
    )


def _has_misattributed_number(
    clause: list[Term], claim: _TermSequence, source: _TermSequence
) -> bool:
    """Detect a claim such as "Basic costs $20" where Basic costs $10 and Pro costs $20."""
    numbers = [term for term in clause if term.is_number and term.key in source.keys]
    words = {term.key for term in clause if not term.is_number}
    if not numbers or not words:
        return False
    overlaps = [(len(words & _get_keys(other)), other) for other in source.clauses]
    max_overlap, closest_clause = max(overlaps, key=lambda pair: pair[0])
    closest_keys = {term.key for count, other in overlaps if count == max_overlap for term in other}
    clause_keys = _get_keys(clause)
    substitutes = [
        term for term in closest_clause if term.is_number and term.key not in clause_keys
    ]
    return any(
        number.key not in closest_keys
        and source.adjacencies[number.key] & source.adjacencies[substitute.key]
        for number in numbers
        for substitute in substitutes
    )


def _has_substitute(term: Term, claim: _TermSequence, source: _TermSequence) -> bool:
    """Return whether `source` has a different number or name instead of `term`."""
    if term.is_number:
        return any(
            candidate.is_number and candidate.key not in claim.keys and candidate.unit == term.unit
            for candidate in source.terms
        )
    return term.is_capitalized and any(
        substitute.is_capitalized and (term.is_name or substitute.is_name)
        for substitute in source.find_substitutes(claim, term)
    )


@dataclass(slots=True)
class _Match:
    verdict: ClaimVerdict
    coverage: float
    # The number of the claim's terms before the first missing one.
    prefix_length: int
    evidence: list[_Sentence]


def verify_claims(answer: str, chunks: list[str]) -> list[Claim]:
    spans = [
        (start, end, terms)
        for start, end in split_sentences(answer)
        if (terms := _extract_claim_terms(answer[start:end]))
    ]
    if not spans:
        return []
    index = _SentenceIndex(chunks, (claim_terms for _, _, claim_terms in spans))
    return [
        _build_claim(answer, start, end, _find_best_match(_TermSequence(claim_terms), index))
        for start, end, claim_terms in spans
    ]


def _extract_claim_terms(sentence: str) -> list[Term]:
    terms = tokenize_sentence(extract_statement(sentence))
    words = {term.word for term in terms if term.key != FIRST_PERSON_KEY}
    return [] if words <= CONVERSATIONAL_WORDS and words & COURTESY_WORDS else terms


def _find_best_match(claim: _TermSequence, index: _SentenceIndex) -> _Match:
    matches = [_Match("unsupported", 0, 0, [])]
    clause_matches = _match_clauses(claim, index)
    for sentence in index.find_candidates(claim.terms):
        match = _compare_sentence(claim, sentence, index, clause_matches)
        if match.coverage == 1 and match.verdict == "supported":
            return match
        matches.append(match)
    # Break ties by prefix length, which favours the sentence with the claim's subject.
    return max(matches, key=lambda match: (match.coverage, match.prefix_length))


def _match_clauses(
    claim: _TermSequence, index: _SentenceIndex
) -> list[tuple[list[Term], _Sentence]]:
    """Match each clause to one sentence, as a claim can join facts from several chunks."""
    clause_matches = []
    for clause in claim.clauses if len(claim.clauses) > 1 else ():
        if len(_get_keys(clause)) < 2:
            continue
        for sentence in index.find_candidates(clause):
            if _get_keys(clause) <= sentence.keys and not _has_contradiction(
                _TermSequence(clause), _TermSequence(sentence.terms), set()
            ):
                clause_matches.append((clause, sentence))
                break
    return clause_matches


def _compare_sentence(
    claim: _TermSequence,
    sentence: _Sentence,
    index: _SentenceIndex,
    clause_matches: list[tuple[list[Term], _Sentence]],
) -> _Match:
    source = _TermSequence(sentence.terms)
    matched_clauses = {
        clause[0].clause
        for clause, matched_sentence in clause_matches
        if matched_sentence is not sentence
    }
    remainder = (
        _TermSequence([term for term in claim.terms if term.clause not in matched_clauses])
        if matched_clauses
        else claim
    )
    missing, evidence, has_conflict = _collect_evidence(remainder, sentence, source, index)
    weights = {term.key: term.weight for term in claim.terms}
    coverage = round(1 - sum(weights[key] for key in missing) / sum(weights.values()), 6)
    prefix_length = len(list(takewhile(lambda term: term.key not in missing, claim.terms)))
    if coverage >= _MIN_RELATED_COVERAGE and (
        has_conflict or _has_contradiction(remainder, source, missing)
    ):
        return _Match("contradicted", coverage, prefix_length, evidence)
    return _Match(
        _determine_verdict(remainder, source, missing, coverage), coverage, prefix_length, evidence
    )


def _collect_evidence(
    claim: _TermSequence, sentence: _Sentence, source: _TermSequence, index: _SentenceIndex
) -> tuple[set[str], list[_Sentence], bool]:
    """Return the missing keys, the cited sentences and whether a neighbour conflicts."""
    missing, evidence = claim.keys - sentence.keys - sentence.heading_keys, [sentence]
    has_conflict, subject_keys = False, _get_keys(claim.terms[:1])
    for neighbour in index.get_neighbours(sentence):
        if shared := missing & neighbour.keys:
            neighbour_terms = _TermSequence(neighbour.terms)
            contributed_keys = _find_contributed_keys(claim, source, neighbour_terms, shared)
            has_conflict |= (
                contributed_keys != shared
                or bool(
                    contributed_keys
                    & neighbour_terms.always_negated_keys - claim.negated_clause_keys
                )
                or (
                    contributed_keys != subject_keys
                    and any(_has_antonym(term, claim, neighbour_terms) for term in claim.terms)
                )
                or any(_has_mixed_rows(claim, neighbour.terms, cited.terms) for cited in evidence)
            )
            if contributed_keys:
                missing -= contributed_keys
                evidence.append(neighbour)
    return missing, evidence, has_conflict


def _find_contributed_keys(
    claim: _TermSequence, source: _TermSequence, neighbour: _TermSequence, shared: set[str]
) -> set[str]:
    """Return the keys that `neighbour` contributes, such as the antecedent of "it".

    A parallel sentence about another subject, such as another product's price, contributes none.
    """
    return {
        term.key
        for term in claim.terms
        if term.key in shared
        and not (
            claim.adjacencies[term.key] & neighbour.adjacencies[term.key]
            and source.find_substitutes(claim, term)
        )
    }


def _determine_verdict(
    claim: _TermSequence, source: _TermSequence, missing: set[str], coverage: float
) -> ClaimVerdict:
    # One unsupported number or name makes the whole claim unsupported.
    has_invented_term = any(
        term.key in missing and (term.is_number or term.is_name) for term in claim.terms
    )
    if has_invented_term or coverage < _MIN_RELATED_COVERAGE or FIRST_PERSON_KEY in missing:
        return "unsupported"
    if claim.negated_keys & missing and not source.negated_keys:
        return "unsupported"
    # A paraphrase changes isolated words. Two consecutive new words add information.
    is_new = [term.key in missing and term.weight == 1 for term in claim.terms]
    if any(map(all, pairwise(is_new))):
        return "partially_supported"
    # The source makes the same statement about a different subject.
    if is_new and is_new[0] and source.terms[0] in source.find_substitutes(claim, claim.terms[0]):
        return "partially_supported"
    return "supported" if coverage >= _MIN_SUPPORTED_COVERAGE else "partially_supported"


def _build_claim(answer: str, start: int, end: int, match: _Match) -> Claim:
    cited = match.evidence if match.coverage >= _MIN_RELATED_COVERAGE else []
    confidence = 1 - match.coverage / 2 if match.verdict == "unsupported" else match.coverage
    return {
        "text": answer[start:end],
        "start": start,
        "end": end,
        "verdict": match.verdict,
        "confidence": round(confidence, 2),
        "chunk": cited[0].chunk if cited else None,
        "evidence_start": min((sentence.start for sentence in cited), default=None),
        "evidence_end": max((sentence.end for sentence in cited), default=None),
    }


def get_unreadable_reason(answer: str, claims: list[Claim], chunks: list[str]) -> str | None:
    """Return why the verifier cannot analyse `answer`, or None if it can."""
    if not claims:
        has_no_terms = extract_statement(answer.strip()) and not tokenize_sentence(answer)
        if has_no_terms or _YES_OR_NO.match(answer):
            return "The answer has no words that the lexical verifier can compare with the context."
        return None
    paraphrased_text = " ".join(
        claim["text"] for claim in claims if not _is_verbatim(claim, chunks)
    )
    language = detect_foreign_language(paraphrased_text) if paraphrased_text else None
    if language and language not in _READABLE_LANGUAGES:
        return f"The lexical verifier cannot detect negation in the answer's language ({language})."
    return None


def _is_verbatim(claim: Claim, chunks: list[str]) -> bool:
    if claim["chunk"] is None:
        return False
    evidence = chunks[claim["chunk"]][claim["evidence_start"] : claim["evidence_end"]]
    return evidence.casefold().strip(" .") == claim["text"].casefold().strip(" .")
