import gzip
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import pytest
from helpers import close
from scipy import stats

import torchmr as mr
from torchmr.analysis.enrichment.genes import nearest_genes
from torchmr.io.genes import read_genes

GENES = pd.DataFrame({"gene": [f"G{i}" for i in range(400)], "chrom": "1", "start": np.arange(400) * 10**6 + 1})
GENES["end"] = GENES.start + 5000


@pytest.fixture(scope="module")
def frame():
    """Variant i lies in gene i. The first 30 act through a confounder."""
    generator = np.random.default_rng(0)
    x = generator.uniform(0.1, 0.2, 80)
    y = np.where(np.arange(80) < 30, 0.8, 0.1) * x + 0.005 * generator.normal(size=80)
    effects = {"beta_exposure": x, "se_exposure": 0.005, "beta_outcome": y, "se_outcome": 0.005}
    return pd.DataFrame({"snp": [f"rs{i}" for i in range(80)], "chrom": "chr1", "pos": GENES.start[:80] + 9, **effects})


@pytest.fixture(scope="module")
def result(frame):
    return mr.PCMR(n_boot=100, n_null=0)(mr.Pairs.from_frame(frame))


def test_offline_finds_the_planted_set_as_fishers_test_does(frame, result, tmp_path):
    sets = {"planted": [*range(12), 50, *range(100, 107)], "wide": range(0, 300), "tiny": range(3)}
    lines = ["\t".join([name, "about", *(f"g{i}" for i in members), "UNKNOWN"]) for name, members in sets.items()]
    (tmp_path / "sets.gmt").write_text("\r\n\r\n".join(lines))
    found = mr.enrich(result, GENES, tmp_path / "sets.gmt", positions=frame.sample(frac=1, random_state=0))
    top = found.table.iloc[0]
    assert (len(found.table), top.cluster, top.gene_set, top.overlap, top.set_size) == (4, 2, "planted", 12, 20)
    close(top.pvalue, stats.fisher_exact([[12, 18], [8, 262]], "greater").pvalue, atol=0)
    close(found.table.pvalue_adjusted.tolist(), stats.false_discovery_control(found.table.pvalue), atol=0)
    assert "planted: 12 of 20" in repr(found)
    close(found.effect(1).estimate, 0.1, atol=0.02)
    for wrong, message in (
        ({"positions": frame.assign(chrom=2)}, "Only 0 of the 80"),
        ({"positions": frame, "sizes": (500, 600)}, "name genes alike"),
        ({}, "to work offline"),
    ):
        with pytest.raises(ValueError, match=message):
            mr.enrich(result, GENES, tmp_path / "sets.gmt", **wrong)


def test_the_papers_choice_of_cluster(scz):
    found = mr.PCMR(intercept=True, rho=0.0197, n_null=0)(scz)["cluster_1"]
    close([found.estimate, found.pvalue], [0.017, 0.391], rtol=0.2)


def test_every_annotation_format_gives_the_same_genes(tmp_path):
    texts = {
        "a.gtf.gz": '#!build\nchrX\ts\tgene\t11\t20\t.\t+\t.\tgene_id "E1"; gene_name "AB-1";\n'
        "chrX\ts\texon\t11\t12\t.\t+\t.\tx\n",
        "a.gff3": "##gff-version 3\nX\ts\tgene\t11\t20\t.\t+\t.\tID=gene:E1;Name=AB-1;biotype=x\n",
        "a.bed": "track name=genes\nchrX\t10\t20\tAB-1\t0\t+\n",
        "a.csv": "Genes\nGene name;Chromosome/scaffold name;Gene start (bp);Gene end (bp)\nAB-1;23;11;20\n",
    }
    for name, text in texts.items():
        (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith("gz") else text.encode())
        assert read_genes(tmp_path / name).to_numpy().tolist() == [["AB-1", "X", 11, 20]]


def test_a_variant_gets_one_gene():
    genes = pd.DataFrame({"gene": list("abc"), "chrom": "1", "start": [100, 150, 5000], "end": [900, 250, 6000]})
    found = nearest_genes(pd.DataFrame({"chrom": ["1"] * 4 + ["2"], "pos": [200, 500, 4200, 9000, 200]}), genes, 1)
    assert found.gene.fillna("").tolist() == ["b", "a", "c", "", ""]
    assert found.distance[2] == 800


@pytest.fixture
def server():
    class StandIn(BaseHTTPRequestHandler):
        def do_POST(self):
            query = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.asked.append((self.path, query))
            if self.path == "/api/snpense/snpense":
                rows = [
                    {"rs_id": snp, "ensgs": [f"E{snp[2:]}"], "gene_names": [f"G{snp[2:]}"], "start": 5}
                    for snp in query["query"]
                ]
                rows[-1] |= {"ensgs": [], "gene_names": [], "start": -1}
            else:
                row = {"source": "GO:BP", "native": "GO:1", "name": "signalling", "p_value": 1e-4, "term_size": 20}
                rows = [row | {"intersection_size": 12}] * ("E0" in query["query"])
            time.sleep(0.3 * self.path.startswith("/slow"))
            self.send_response(503 if self.path.startswith("/down") else 200)
            self.end_headers()
            self.wfile.write(
                b"<html>" if self.path.startswith("/odd") else json.dumps({"result": rows, "meta": {}}).encode()
            )

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.asked, server.address = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_gprofiler_gets_only_ids_and_its_answer_is_read(result, server):
    found = mr.enrich(result, gprofiler=server.address)
    assert found.table[["cluster", "gene_set", "overlap", "pvalue_adjusted"]].to_numpy().tolist() == [
        [2, "GO:1", 12, 1e-4]
    ]
    assert found.variants.gene.isna().tolist() == [False] * 79 + [True]
    assert server.asked[0][1] == {"query": [f"rs{i}" for i in range(80)]}
    path, query = server.asked[2]
    assert (path, query["organism"], query["query"]) == ("/api/gost/profile/", "hsapiens", [f"E{i}" for i in range(30)])


@pytest.mark.parametrize(("place", "message"), [("slow", "timed out"), ("down", "503"), ("odd", "unknown form")])
def test_a_failure_of_gprofiler_is_an_error_and_never_an_empty_table(result, server, place, message):
    with pytest.raises(ConnectionError, match=message):
        mr.enrich(result, gprofiler=f"{server.address}/{place}", timeout=0.1 if place == "slow" else 30)
