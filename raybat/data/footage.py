"""Which videos show the same footage, by the nearest neighbours of their crops' descriptors.

No fixed distance would do, since data sets differ in how alike their pictures are. A distance is divided by the two
crops' root-mean-square distances to all crops, and so becomes a ratio that is about 1 between strangers.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from raybat.data.descriptors import LENGTH

# Below this ratio two crops are the same footage. A recompressed copy has about 0.15.
SAME = 0.32
# An evaluation excludes a little more: there a false alarm costs one video, and a miss is a leak.
SEEN = 0.38
# Below this they may be the same, which is reason enough to keep two stills in one split.
NEAR = 0.5
# A piece of footage with fewer crops than is usual has probably been cut off from the rest, and may lie further away.
NEAR_TO_A_FRAGMENT = 0.8
COPY_BITS = 4  # the most in which the perceptual hashes of two copies of one frame differ
# Among more crops, the nearest stranger comes closer, as it would in a space of this many dimensions.
_USUAL_CROPS, _DIMENSIONS = 2000, 16
_NEIGHBOURS, _KEPT = 24, 3
# A long video's crops are all one another's neighbours. Later rounds take this few of each piece of footage.
_THINNED, _ROUNDS = 16, 4
_EXACT_CROPS = 5000  # up to here every pair is compared
_PROBES, _QUERIES = 8, 50_000


class Match(NamedTuple):
    """Two videos, by their numbers."""

    first: int
    second: int
    same: bool  # and not merely near
    copy: bool  # they hold the very same frame


class _Neighbours:
    """An index of descriptors. Beyond a few thousand it searches only the nearest cells of a k-means partition."""

    def __init__(self, descriptors: np.ndarray) -> None:
        import faiss

        points = descriptors.astype(np.float32)
        self._index: Any = faiss.IndexFlatL2(LENGTH)
        if len(points) > _EXACT_CROPS:
            self._index = faiss.IndexIVFFlat(self._index, LENGTH, int(2 * len(points) ** 0.5))
            self._index.cp.niter, self._index.cp.max_points_per_centroid = 5, 40
            self._index.cp.min_points_per_centroid = 1
            self._index.nprobe = _PROBES
            self._index.train(points)
        self._index.add(points)

    def nearest(self, descriptors: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Distances and positions, [query, count]. Where there are too few neighbours, the distance is huge."""
        squares, positions = self._index.search(descriptors.astype(np.float32), count)
        return np.sqrt(squares.clip(0)), positions.clip(0)


def _scales(descriptors: np.ndarray, population: np.ndarray) -> np.ndarray:
    """The length that counts as 1 at each descriptor."""
    sample = population[:: 1 + len(population) // 20_000].astype(np.float32)
    offsets = descriptors - sample.mean(0)
    spread = np.sqrt(np.einsum("ij,ij->i", offsets, offsets) + sample.var(0).sum())
    return np.maximum(spread, 1) * min(1, _USUAL_CROPS / len(population)) ** (1 / _DIMENSIONS)


class KnownFootage:
    """The footage of some crops, by their descriptors."""

    def __init__(self, descriptors: np.ndarray) -> None:
        self._known = descriptors[descriptors.any(1)]
        self._index = _Neighbours(self._known)

    def holds(self, descriptors: np.ndarray) -> np.ndarray:
        """For each of these, whether it is of the same footage as a known crop."""
        if not len(self._known) or not len(descriptors):
            return np.zeros(len(descriptors), bool)
        distances, positions = (found[:, 0] for found in self._index.nearest(descriptors, 1))
        scales = np.sqrt(_scales(descriptors, self._known) * _scales(self._known[positions], self._known))
        return (distances < SEEN * scales) & descriptors.any(1)


def find_matches(videos: np.ndarray, descriptors: np.ndarray, hashes: pd.Series, digests: pd.Series) -> list[Match]:
    """Enough pairs of videos to connect each piece of footage, the closest first. The arguments have a row a crop."""
    telling = descriptors.any(1)
    identical = _identical(digests, np.flatnonzero(telling | (_sizes(videos) == 1)))
    pairs = pd.concat([identical, _close_pairs(videos, descriptors, np.flatnonzero(telling))], ignore_index=True)
    bits = np.frombuffer(bytes.fromhex("".join(hashes.tolist())), np.uint64)
    same = pairs.ratio.to_numpy() < SAME
    ends = np.sort(videos[pairs[["crop", "other"]].to_numpy()], axis=1)
    pairs = pairs.assign(first=ends[:, 0], second=ends[:, 1], same=same)
    pairs["copy"] = same & (np.bitwise_count(bits[pairs.crop] ^ bits[pairs.other]) <= COPY_BITS)
    by_videos = pairs[ends[:, 0] != ends[:, 1]].groupby(["first", "second"], as_index=False)
    closest = by_videos.agg({"ratio": "min", "same": "any", "copy": "any"}).sort_values("ratio", kind="stable")
    return list(map(Match, *(closest[name].tolist() for name in Match._fields), strict=True))


def _identical(digests: pd.Series, crops: np.ndarray) -> pd.DataFrame:
    codes = pd.factorize(digests.iloc[crops])[0]
    firsts = crops[np.unique(codes, return_index=True)[1][codes]]
    return pd.DataFrame({"crop": crops, "other": firsts, "ratio": 0.0})[crops != firsts]


def _close_pairs(videos: np.ndarray, descriptors: np.ndarray, crops: np.ndarray) -> pd.DataFrame | None:
    """Each round looks beyond the footage that the rounds before it have joined."""
    if len(crops) < 2:
        return None
    scales = _scales(descriptors, descriptors[crops])
    footage, queries, found = videos, crops, []
    for _ in range(_ROUNDS):
        index, new = _Neighbours(descriptors[crops]), []
        for own in np.array_split(queries, 1 + len(queries) // _QUERIES):
            distances, positions = index.nearest(descriptors[own], _NEIGHBOURS)
            others = crops[positions]
            ratios = distances / np.sqrt(scales[own, None] * scales[others])
            close = (ratios < NEAR_TO_A_FRAGMENT) & (footage[own, None] != footage[others])
            rows, columns = np.nonzero(close & (close.cumsum(1) <= _KEPT))
            new.append(
                pd.DataFrame({"crop": own[rows], "other": others[rows, columns], "ratio": ratios[rows, columns]})
            )
        found += new
        before, footage = footage, _joined(footage, pd.concat(new).query(f"ratio < {SAME}"))
        hidden = (_sizes(footage) > _sizes(before))[crops] | (_sizes(footage[crops]) > _THINNED)
        kept = _thinned(footage[crops])
        crops, queries = crops[kept], crops[kept & hidden]
        if not len(queries):
            break
    pairs = pd.concat(found, ignore_index=True)
    return pairs[(pairs.ratio < NEAR) | _is_way_back(pairs, footage)]


def _is_way_back(pairs: pd.DataFrame, footage: np.ndarray) -> np.ndarray:
    """Marks the closest pair from each fragment to a piece of footage that is larger."""
    sizes = _sizes(footage)
    smaller = np.where(sizes[pairs.crop] < sizes[pairs.other], pairs.crop, pairs.other)
    leaves = (sizes[pairs.crop] != sizes[pairs.other]) & (sizes[smaller] < np.median(sizes))
    return pairs.index.isin(pairs.ratio[leaves].groupby(footage[smaller[leaves]]).idxmin())


def _joined(footage: np.ndarray, pairs: pd.DataFrame) -> np.ndarray:
    ends = footage[pairs.crop], footage[pairs.other]
    graph = coo_array((np.ones(len(pairs), bool), ends), shape=(footage.max() + 1,) * 2)
    return connected_components(graph, directed=False)[1][footage]


def _sizes(footage: np.ndarray) -> np.ndarray:
    """For each crop, how many its footage has."""
    return np.bincount(footage)[footage]


def _thinned(footage: np.ndarray) -> np.ndarray:
    """Marks evenly spaced crops of each piece of footage."""
    place = pd.Series(footage).groupby(footage).cumcount().to_numpy()
    return place * _THINNED % _sizes(footage) < _THINNED
