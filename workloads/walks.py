"""Exact counts of the walks that start at each node of a graph, over Reed-Solomon, checked with NetworkX."""

import common
import inputs
import networkx as nx
import numpy as np

import coded_exec as ce


def count_walks(adjacency, longest):
    """Row i counts each node's walks of i steps. It ends early if the next row would not fit int64."""
    counts = [np.ones(adjacency.shape[0], np.int64)]
    try:
        while len(counts) <= longest:
            counts.append(adjacency @ counts[-1])
    except ce.AccuracyError:
        pass
    return np.array(counts)


def count_in_python(graph, longest):
    """The same in Python's integers, which neither round nor overflow."""
    counts = [[1] * len(graph)]
    while len(counts) <= longest:
        longer = [sum(counts[-1][end] for end in graph[node]) for node in range(len(graph))]
        if max(longer) >= 2**63:
            break
        counts.append(longer)
    return counts


@common.plain_errors()
def main(argv=None):
    parser = common.options(__doc__, inputs.GRAPH)
    parser.add_argument("--length", type=common.count, default=30, help="the longest walk (default: 30)")
    parser.add_argument("--undirected", action="store_true", help=inputs.UNDIRECTED)
    args = parser.parse_args(argv)
    nodes, adjacency = inputs.graph(args.file, args.undirected)
    print(f"{len(nodes):,} nodes and {adjacency.nnz:,} edges")

    answers = common.race(args, adjacency, lambda A: count_walks(A, args.length), code="reed-solomon")

    expected = count_in_python(nx.DiGraph(adjacency), args.length)
    counts = common.check(answers, lambda found: int(found.tolist() != expected), 0, "Python's integers")
    length, last = len(counts) - 1, counts[-1]
    if length < args.length:
        print(f"Counts of walks longer than {length} steps do not fit int64.")
    print(f"{sum(last.tolist()):,} walks of {length} steps, {last.max():,} from node {nodes[last.argmax()]}")


if __name__ == "__main__":
    main()
