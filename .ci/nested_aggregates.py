"""A clang-tidy check for a construct that GCC 12 compiles wrongly.

In `Outer{{a, b}, f()}`, if `f` throws, the members of the inner aggregate are destroyed twice. The
same happens with `.inner = {a, b}`, and where the inner aggregate is left out. Naming its type, as
in `Outer{Inner{a, b}, f()}`, avoids that.
"""

MOST_MEMBERS = 14

DEFINITIONS = """\
let aggregate hasType(hasCanonicalType(recordType()))
let owner expr(hasType(hasCanonicalType(recordType(hasDeclaration(cxxRecordDecl(
  unless(hasAnyName("basic_string_view", "span", "array", "atomic", "duration")),
  anyOf(isInStdNamespace(), isClass(), hasMethod(cxxDestructorDecl(isUserProvided())))))))))
let inner initListExpr(aggregate, hasDescendant(owner))
let call expr(anyOf(callExpr(), cxxConstructExpr(hasAnyArgument(expr()))))
let throwing expr(anyOf(call, hasDescendant(call)))
"""


def custom_check() -> dict[str, object]:
    """An item of clang-tidy's `CustomChecks`."""
    # A matcher cannot say "a later initialiser", so every pair of positions is spelt out.
    pairs = [
        f"allOf(hasInit({first}, inner), hasInit({later}, throwing))"
        for later in range(MOST_MEMBERS)
        for first in range(later)
    ]
    match = f'match initListExpr(aggregate, anyOf({", ".join(pairs)})).bind("outer")\n'
    message = "name the type of each nested aggregate, or GCC 12 may destroy it twice"
    return {
        "Name": "nested-aggregate",
        "Query": DEFINITIONS + match,
        "Diagnostic": [{"BindName": "outer", "Level": "Warning", "Message": message}],
    }
