"""Which heads and blocks move the carry? (The paper's eq. 5, and Figures 4 and 10 to 15.)"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from carrylens.arithmetic.problem import Pair
from carrylens.engine.contrast import Place
from carrylens.engine.sweep import Effects
from carrylens.experiments.rows import describe_pair


def effects_table(pairs: Sequence[Pair], effects: Effects, place: Place) -> pd.DataFrame:
    """A row for each pair and each head that has a value. `head` is 0 at a site without heads."""
    pair, layer, head = np.nonzero(~effects.effect.isnan().numpy())
    about = pd.DataFrame(describe_pair(each) for each in pairs).iloc[pair].reset_index(drop=True)
    return about.assign(
        site=place.site,
        at=place.at,
        frozen=" ".join(str(frozen) for _, frozen in place.frozen),
        layer=layer,
        head=head,
        effect=effects.effect.numpy()[pair, layer, head].astype(float),
        logit_difference=effects.logit_difference.numpy()[pair, layer, head].astype(float),
        exact=effects.exact.numpy()[layer, head],
        noise=effects.noise.numpy()[pair].astype(float),
    )
