"""Feedback rules: what a layer sends back in place of its gradient through its own weight."""

from sidegrad._reach.rule import Rule
from sidegrad.feedback._direct import Direct
from sidegrad.feedback._matrices import Fixed, KolenPollack, Random, SignSymmetric

__all__ = ["Direct", "Fixed", "KolenPollack", "Random", "Rule", "SignSymmetric"]
