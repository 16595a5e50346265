"""Parsing an expression with sqlglot, which is shown only the tokens of a short list.

sqlglot knows many statements, keywords and functions. Here all other keywords become names of
columns, and functions are left uninterpreted, so that `parsing` alone says what each one means.
"""

import sqlglot
from sqlglot import exp
from sqlglot.errors import ParseError, TokenError
from sqlglot.tokenizer_core import Token, TokenType

from blindsum_common.tabular.reading.expressions.steps import ExpressionError

MAX_NESTING = 20
CALL = "call "  # Before a function's name, this keeps sqlglot from recognising it.
TOO_DEEP = "it is nested too deeply. Give a part of it a name under [data.derive]"

_WORDS = {"AND", "OR", "NOT", "IS", "NULL", "TRUE", "FALSE", "BETWEEN", "IN", "LIKE", "ILIKE"}
_WORDS |= {"CASE", "WHEN", "THEN", "ELSE", "END", "FROM", "FOR", "AS"}
_SIGNS = {"(", ")", ",", ".", "+", "-", "*", "/", "%", "::"}
_SIGNS |= {"=", "==", "<>", "!=", "<", "<=", ">", ">="}
_OWN_SYNTAX = {"CAST", "EXTRACT", "SUBSTRING"}
_VALUES = TokenType.STRING, TokenType.NUMBER
_QUOTING = "Put text in 'single quotes', and a name with spaces or signs in \"double quotes\""
_INSTEAD = {
    "&": "Use AND",
    "&&": "Use AND",
    "|": "Use OR",
    "||": "Use OR. Texts cannot be joined",
    "!": "Use NOT",
    "^": "Use POWER(x, 2)",
    "~": "Use LIKE 'I63%'",
    ";": "Write one expression",
}


def syntax_tree(text: str) -> exp.Expr:
    """Parse one expression. Raises ExpressionError."""
    dialect = sqlglot.Dialect()
    try:
        tokens = dialect.tokenize(text)
    except TokenError:
        raise ExpressionError("a quote or a comment is never closed. Close it") from None
    if not tokens:
        raise ExpressionError("it is empty. Write an expression, or remove the key")
    _check_nesting(tokens)
    for before, token, after in zip([None, *tokens], tokens, [*tokens[1:], None], strict=False):
        _restrict(before, token, after)
    try:
        (tree,) = dialect.parser().parse_into(exp.Condition, tokens, text)
    except ParseError as error:
        found = error.errors[0] if error.errors else {}
        if "recursion" in str(found.get("description")):
            raise ExpressionError(TOO_DEEP) from None
        place = found.get("line"), found.get("col")
        at = next((it.start for it in tokens if (it.line, it.col) == place), None)
        raise ExpressionError(
            f"this is not SQL. Look for a missing value, operator or END. {_QUOTING}", at
        ) from None
    if tree is None:
        raise ExpressionError("this is not an expression")
    return tree


def _check_nesting(tokens: list[Token]) -> None:
    opened: list[Token] = []
    pairs = {TokenType.L_PAREN: TokenType.R_PAREN, TokenType.CASE: TokenType.END}
    for token in tokens:
        if token.token_type in pairs:
            opened.append(token)
        elif token.token_type in pairs.values():
            if not opened:
                raise ExpressionError(f"this closes nothing. {_QUOTING}", token.start)
            if pairs[opened[-1].token_type] != token.token_type:
                break
            opened.pop()
        if len(opened) > MAX_NESTING:
            raise ExpressionError(TOO_DEEP, token.start)
    if opened:
        closing = "END" if opened[-1].token_type == TokenType.CASE else ")"
        raise ExpressionError(f"this is never closed. Add {closing}", opened[-1].start)


def _restrict(before: Token | None, token: Token, after: Token | None) -> None:
    """Refuse a token that is not on the list, or make it a plain name."""
    word, following = token.text.upper(), after.token_type if after else None
    if token.token_type.name.endswith("_STRING"):
        raise ExpressionError("leave out the letter before the quote", token.start)
    if token.token_type in (*_VALUES, TokenType.IDENTIFIER) or word in _WORDS or word in _SIGNS:
        return
    if word in ("SELECT", "WHERE"):
        raise ExpressionError(f"leave out {word}: an expression is about one row", token.start)
    if not word.replace("_", "a").isalnum():
        advice = _INSTEAD.get(word, _QUOTING)
        raise ExpressionError(f"{token.text[:30]!r} is not allowed. {advice}", token.start)
    is_type = before is not None and before.text.upper() in ("AS", "::")
    if is_type or (word in ("DATE", "INTERVAL") and following in _VALUES):
        return
    if following != TokenType.L_PAREN:
        token.token_type = TokenType.IDENTIFIER
    elif word not in _OWN_SYNTAX:
        token.token_type = TokenType.VAR
        token.text = CALL + token.text
