import networkx as nx
import numpy as np
import pytest

import thinwire as tw


@pytest.mark.parametrize("name", ["ring", "path", "star", "torus", "complete", "exponential", "random:0.9"])
@pytest.mark.parametrize("agents", [1, 2, 3, 4, 12, 60])
def test_weights_and_spectrum(name, agents):
    graph = tw.Graph(name, agents)
    W = graph.matrix.toarray()
    degrees = (W > 0).sum(1) - 1
    for i, j in graph.links:
        assert W[i, j] == W[j, i] == 1 / (1 + max(degrees[i], degrees[j]))
    assert W.sum(0) == pytest.approx(np.ones(agents))
    assert graph.spectral_gap == pytest.approx(1 - np.linalg.norm(W - 1 / agents, 2))
    assert graph.spread == pytest.approx(np.linalg.norm(W - np.eye(agents), 2))


@pytest.mark.parametrize(
    ("name", "agents", "links"),
    [("ring", 1, 0), ("ring", 2, 1), ("ring", 10, 10), ("torus", 4, 4), ("torus", 12, 24), ("exponential", 8, 20)],
)
def test_no_link_is_doubled(name, agents, links):
    assert len(tw.Graph(name, agents).links) == links


def test_a_long_rings_gap_needs_no_dense_matrix(monkeypatch):
    monkeypatch.delattr(np.linalg, "eigh")
    assert tw.ring(10_000).spectral_gap == pytest.approx(2 / 3 * (1 - np.cos(2 * np.pi / 10_000)), rel=1e-6)


@pytest.mark.parametrize("graph", [nx.path_graph(8), nx.lollipop_graph(6, 4), nx.gnp_random_graph(24, 0.25, seed=1)])
def test_the_fastest_weights_come_near_the_semidefinite_optimum(graph):
    import cvxpy as cp

    n = len(graph)
    incidence, weights = nx.incidence_matrix(graph, oriented=True).toarray(), cp.Variable(graph.size(), nonneg=True)
    W = np.eye(n) - incidence @ cp.diag(weights) @ incidence.T
    best = 1 - cp.Problem(cp.Minimize(cp.norm(W - 1 / n, 2)), [cp.diag(W) >= 0]).solve()
    fastest = tw.Graph(graph, weights="fastest")
    assert fastest.matrix.min() >= -1e-12
    assert tw.Graph(graph).spectral_gap < 0.93 * best < fastest.spectral_gap < 1.001 * best


def test_an_edge_list_as_windows_saves_it(tmp_path):
    path = tmp_path / "links.txt"
    path.write_bytes("# a ring\r\n0 1\r\n1,2\r\n\r\n2\t3 # last but one\r\n3 0\r\n0 3".encode("utf-8-sig"))
    assert np.array_equal(tw.Graph(path, 4).matrix.toarray(), tw.Graph("RING", 4).matrix.toarray())
    with pytest.raises(tw.InputError, match=r"links\.txt, line 5: expected two agent numbers from 0 to 2"):
        tw.Graph(path, 3)


def test_an_explicit_matrix_keeps_its_weights():
    assert tw.Graph([[0.75, 0.25], [0.25, 0.75]]).spectral_gap == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("topology", "agents", "message"),
    [
        (nx.Graph([(0, 1), (2, 3)]), None, "disconnected.*agent 0 to agent 2"),
        (np.eye(3), None, "disconnected"),
        ([[0.5, 0.5], [0.25, 0.75]], None, "not symmetric"),
        ([[0.5, 0.25], [0.25, 0.5]], None, "row 0 sums to 0.75"),
        ([[1.5, -0.5], [-0.5, 1.5]], None, "negative"),
        ([[0, 1], [1, 0]], None, "never agree"),
        (nx.DiGraph([(0, 1)]), None, "undirected"),
        (nx.path_graph(3), 4, "3 agents, not 4"),
        ("rign", 3, "Did you mean 'ring'"),
        ("random:2", 3, "probability"),
        ("torus", 7, "prime"),
        ("complete", 10**6, "needs about"),
    ],
)
def test_refusals(topology, agents, message):
    with pytest.raises(tw.InputError, match=message):
        tw.Graph(topology, agents)
