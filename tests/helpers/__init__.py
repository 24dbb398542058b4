"""What the tests share: references, generators of cases, and stand-ins. No test is collected from here."""
