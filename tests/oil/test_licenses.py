import pytest

from oil.licenses import License, is_use_allowed

PRIVATE = ["any"]
NON_COMMERCIAL = ["any", "redistributable"]
COMMERCIAL = ["any", "redistributable", "commercial"]


@pytest.mark.parametrize(
    ("name", "url", "expected_uses"),
    [
        (
            "Attribution-NonCommercial-ShareAlike License",
            "http://creativecommons.org/licenses/by-nc-sa/2.0/",
            NON_COMMERCIAL,
        ),
        ("Attribution-NonCommercial License", "", NON_COMMERCIAL),
        ("Attribution-NonCommercial-NoDerivs License", "", PRIVATE),
        ("Attribution License", "http://creativecommons.org/licenses/by/2.0/", COMMERCIAL),
        ("Attribution-ShareAlike License", "", COMMERCIAL),
        ("Attribution-NoDerivs License", "", PRIVATE),
        ("No known copyright restrictions", "http://flickr.com/commons/usage/", COMMERCIAL),
        ("United States Government Work", "http://www.usa.gov/copyright.shtml", COMMERCIAL),
        ("CC BY 4.0", "https://creativecommons.org/licenses/by/4.0/", COMMERCIAL),
        ("cc-by-nc-4.0", "", NON_COMMERCIAL),
        ("CC BY-NC4.0", "", NON_COMMERCIAL),
        ("CC BY-ND4.0", "", PRIVATE),
        ("", "https://creativecommons.org/licenses/by-nd/4.0/", PRIVATE),
        ("CC0 1.0", "", COMMERCIAL),
        ("Public Domain", "", COMMERCIAL),
        ("Attribution required, research use", "", PRIVATE),
        ("MIT Places: research only", "", PRIVATE),
        ("Private", "", PRIVATE),
        ("", "", PRIVATE),
    ],
)
def test_is_use_allowed_follows_license_terms(name, url, expected_uses):
    allowed_uses = [use for use in ("any", "redistributable", "commercial") if is_use_allowed(License(name, url), use)]
    assert allowed_uses == expected_uses
