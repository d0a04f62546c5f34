"""Graphs by name, from files and from matrices: their weights, their spectra, and what is refused."""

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


@pytest.mark.parametrize("agents", [1, 2, 3, 4, 6, 8, 9, 12, 16, 35])
def test_a_named_graph_equals_that_of_networkx(agents):
    rows = {1: 1, 2: 1, 3: 1, 4: 2, 6: 2, 8: 2, 9: 3, 12: 3, 16: 4, 35: 5}[agents]
    powers_of_two = [distance for distance in (1, 2, 4, 8, 16, 32) if distance < agents]
    graphs = {
        "ring": nx.cycle_graph(agents),
        "path": nx.path_graph(agents),
        "star": nx.star_graph(agents - 1),
        "torus": nx.grid_2d_graph(rows, agents // rows, periodic=True),
        "complete": nx.complete_graph(agents),
        "exponential": nx.circulant_graph(agents, powers_of_two),
        "random:0.9": nx.fast_gnp_random_graph(agents, 0.9, seed=0),
    }
    for name, graph in graphs.items():
        ours = tw.Graph(name, agents)
        expected = tw.Graph(graph)
        assert np.array_equal(ours.links, expected.links), name
        assert ours.checksum == expected.checksum, name


def test_a_long_rings_gap_needs_no_dense_matrix(monkeypatch):
    monkeypatch.delattr(np.linalg, "eigh")
    assert tw.ring(10_000).spectral_gap == pytest.approx(2 / 3 * (1 - np.cos(2 * np.pi / 10_000)), rel=1e-6)


@pytest.mark.parametrize("graph", [nx.path_graph(8), nx.lollipop_graph(6, 4), nx.gnp_random_graph(24, 0.25, seed=1)])
def test_the_fastest_weights_come_near_the_semidefinite_optimum(graph):
    import cvxpy as cp

    n = len(graph)
    incidence = nx.incidence_matrix(graph, oriented=True).toarray()
    weights = cp.Variable(graph.size(), nonneg=True)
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


KITE = nx.Graph([(0, 1), (0, 2), (1, 2), (2, 3), (3, 4)])  # lopsided, so that a wrong numbering shows


def lines(form, nodes=range(5)):
    """Write the kite with a line for each link. `form` gets the link's two ends, and its number as `row`."""
    return "".join(form.format(nodes[i], nodes[j], row=row) + "\n" for row, (i, j) in enumerate(KITE.edges))


def labelled(graph):
    return nx.relabel_nodes(graph, dict(enumerate("abcde")))


KITE_FILES = {
    "networkx.txt": "\n".join(nx.generate_edgelist(KITE)),
    "attributes.txt": lines("{} {} {{'weight': 2.5, 'kind': 'a, b'}}"),
    "weights.txt": lines("{} {} 7"),
    "decimal-commas.csv": lines("{};{};0,5"),
    "numpy.txt": lines("{:.18e} {:.18e}"),
    "both-ways.txt": lines("{0} {1}\n{1} {0}"),
    "from-one.txt": lines("{}\t{}", range(1, 6)),
    "sparse-ids.txt": lines("{} {}", [7, 30, 200, 1000, 1001]),
    "node-count.txt": "5\n" + lines("{} {}"),
    "two-counts.txt": "5\n5\n" + lines("{} {}"),
    "counts.txt": "5 5\n" + lines("{} {} 2", range(1, 6)),
    "matrix-market.mtx": "%%MatrixMarket matrix coordinate pattern symmetric\n5 5 5\n" + lines("{1} {0}", range(1, 6)),
    "header.csv": "A kite of five hosts\n\nu,v\n" + lines("{},{}"),
    "gephi.csv": "Id,Source,Target,Type,Weight\n" + lines("{row},{},{},Undirected,1.0"),
    "pandas.csv": ",u,v\n" + lines("{row},{},{}"),
    "names.txt": lines("{} {}", ["n1", "n2", "n9", "n10", "n11"]),
    "towns.csv": "from,to\n" + lines("{}, {}", ["Bern", "La Paz", "Malmö", "New York", "oslo"]),
    "kite.gml": "\n".join(nx.generate_gml(KITE)),
    "labels.gml": "\n".join(nx.generate_gml(labelled(nx.Graph(list(KITE.edges)[::-1])))),
    "kite.graphml": "\n".join(nx.generate_graphml(KITE)),
    "directed.graphml": "\n".join(nx.generate_graphml(labelled(KITE).to_directed())),
}


@pytest.mark.parametrize("name", KITE_FILES)
def test_every_form_of_a_file_gives_the_same_graph(tmp_path, name):
    (tmp_path / name).write_text(KITE_FILES[name], "utf-8")
    graph = tw.Graph(str(tmp_path / name), 5)
    assert graph.links.tolist() == [list(link) for link in KITE.edges]
    assert graph.checksum == tw.Graph(KITE).checksum


def test_unused_weights_and_renumbered_nodes_are_reported(tmp_path, caplog):
    (tmp_path / "links.txt").write_text("1 2 5\n2 3 1\n")
    tw.Graph(tmp_path / "links.txt", 3)
    assert "weights are not used" in caplog.text
    assert "agents 0 to 2 are the nodes 1, 2, 3, in that order" in caplog.text


@pytest.mark.parametrize(("text", "names"), [("a b\nb c", ["B", "C", "A"]), ("1 2\n2 3", ["2", "3", "1"])])
def test_nodes_are_matched_to_the_agents_names(tmp_path, text, names):
    (tmp_path / "links.txt").write_text(text)
    assert tw.Graph(tmp_path / "links.txt", 3, names=names).links.tolist() == [[0, 1], [0, 2]]


@pytest.mark.parametrize(
    ("name", "text", "names", "message"),
    [
        ("a.txt", "0 1\n1 2\n2", None, "line 3: expected two agent numbers or names"),
        ("a.txt", "0 1\n1 2.5\n2 3", None, "line 2: expected two agent numbers or names"),
        ("a.txt", "1 2\n2 3\n3 4\n4 5", None, "line 4: expected two agent numbers from 1 to 4, not 5"),
        ("a.txt", "a b\nb c", None, "3 nodes .* for 4 agents"),
        ("a.txt", "9\n0 1\n1 2\n2 3", None, "line 1: 9 is neither the number of agents"),
        ("a.txt", "4 3\n1 2\n2 3\n1 4", None, "line 1: this may be a link, or the numbers of nodes and links"),
        ("a.txt", "0 1 1\n1 2 0\n2 3 1", None, "line 2: .* has the weight 0"),
        ("a.txt", "0 1 3\n1 2\n2 3", None, "line 2: this may be a list of neighbours"),
        ("a.txt", "0 1 3\n1 0 2\n2 1 3\n3 0 2", None, "line 1: this may be a list of neighbours"),
        ("a.txt", "0 1 0 1\n1 0 1 0\n0 1 0 1\n1 0 1 0", None, "line 1: .* a row of a matrix"),
        ("a.csv", "id,u,v\n0,1,2\n1,2,3\n2,3,0", None, "line 1: which of id, u, v are a link's ends"),
        ("a.csv", "source,target,weight\n0,1,1\n1,,2\n2,3,1", None, "line 3: expected two"),
        (
            "a.txt",
            "oslo bern\nbern roma\nroma riga",
            ["Oslo", "Bern", "Rome", "Riga"],
            "line 2: unknown site 'roma'.*Oslo, Bern, Rome",
        ),
        ("a.txt", "11 12\n12 13\n13 15", ["11", "12", "13", "14"], "line 3: unknown site '15'"),
        ("a.txt", "a b\nb c\nc d", [], "Number them from 0"),
        ("a.gml", "graph [ node [ id 0 ]", None, "not valid GML"),
        ("a.graphml", "<graphml><graph>", None, "not valid GML or GraphML"),
        ("a.gml", "\n".join(nx.generate_gml(nx.path_graph(4, nx.DiGraph))), None, "nothing leads back from 1 to 0"),
    ],
)
def test_doubtful_files_are_refused(tmp_path, name, text, names, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(tw.InputError, match=f"{name}.*{message}"):
        tw.Graph(tmp_path / name, 4, names=names)


def test_a_complete_graph_is_the_same_however_it_is_made():
    assert len({tw.Graph(topology, 9).checksum for topology in ("complete", "random:1", nx.complete_graph(9))}) == 1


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
        ("complete", 10_000, "graph of 10,000 agents"),
        ("random:0.2", 10_000, "graph of 10,000 agents"),
        ("exponential", 400_000, "graph of 400,000 agents"),
        ("ring", 10**7, "graph of 10,000,000 agents"),
        ("links.txt", 3, "links.txt does not exist"),
    ],
)
def test_refusals(topology, agents, message):
    with pytest.raises(tw.InputError, match=message):
        tw.Graph(topology, agents)
