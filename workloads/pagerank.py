"""PageRank by power iteration, checked against NetworkX."""

import common
import inputs
import networkx as nx
import numpy as np
from scipy import sparse

DAMPING = 0.85


def pagerank(links, dangling):
    """`links` is column-stochastic, apart from the `dangling` nodes, whose rank is shared among all."""
    size = links.shape[0]
    rank, change = np.full(size, 1 / size), 1
    while change > 1e-9:
        new = DAMPING * (links @ rank) + (DAMPING * rank[dangling].sum() + 1 - DAMPING) / size
        rank, change = new, abs(new - rank).sum()
    return rank


@common.plain_errors()
def main(argv=None):
    parser = common.options(__doc__, inputs.GRAPH)
    parser.add_argument("--undirected", action="store_true", help=inputs.UNDIRECTED)
    args = parser.parse_args(argv)
    nodes, adjacency = inputs.graph(args.file, args.undirected)
    degrees = adjacency.sum(axis=1)
    links = sparse.csr_array(adjacency.T @ sparse.diags_array(1 / np.maximum(degrees, 1)))
    print(f"{len(nodes):,} nodes, {(degrees == 0).sum():,} of them dangling, and {adjacency.nnz:,} edges")

    answers = common.race(args, links, lambda A: pagerank(A, degrees == 0), code="sparse")

    expected = nx.pagerank(nx.DiGraph(adjacency), DAMPING, tol=1e-11 / len(nodes), max_iter=1000)
    expected = [expected[node] for node in range(len(nodes))]
    rank = common.check(answers, lambda rank: abs(rank - expected).sum(), 1e-7, "NetworkX")
    for place in np.argsort(-rank)[:5]:
        print(f"node {nodes[place]}: {rank[place]:.6f}")


if __name__ == "__main__":
    main()
