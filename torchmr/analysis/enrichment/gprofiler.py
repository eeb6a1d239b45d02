"""A client for the two g:Profiler services that PCMR's paper uses."""

import http.client
import json
import urllib.error
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from torchmr import __version__
from torchmr.data.summary import printable

ADDRESS = "https://biit.cs.ut.ee/gprofiler"
LARGEST_ANSWER = 200_000_000  # bytes
FIELDS = {
    "native": "gene_set",
    "name": "description",
    "term_size": "set_size",
    "intersection_size": "overlap",
    "p_value": "pvalue_adjusted",
    "source": "source",
}


@dataclass(frozen=True)
class GProfiler:
    address: str
    timeout: float

    def genes(self, snps: Sequence[str]) -> pd.DataFrame:
        """`snp, gene, gene_id` for each gene that an rsID lies in."""
        rows = (
            self._post("/api/snpense/snpense", {"query": list(snps)}, ("rs_id", "ensgs", "gene_names")) if snps else []
        )
        found = [
            (row["rs_id"], name or gene, gene)
            for row in rows
            for gene, name in zip(
                row["ensgs"] or (), [*(row["gene_names"] or ()), *[""] * len(row["ensgs"] or ())], strict=False
            )
            if gene
        ]
        return pd.DataFrame(found, columns=["snp", "gene", "gene_id"]).drop_duplicates()

    def gene_sets(self, genes: Sequence[str], sources: Sequence[str]) -> pd.DataFrame:
        """The sets that are significant after g:Profiler's own correction."""
        query = {
            "organism": "hsapiens",
            "query": list(genes),
            "sources": list(sources),
            "user_threshold": 0.05,
            "no_evidences": True,
        }
        rows = self._post("/api/gost/profile/", query, tuple(FIELDS)) if genes else []
        return pd.DataFrame([[row[field] for field in FIELDS] for row in rows], columns=list(FIELDS.values()))

    def _post(self, service: str, query: dict[str, Any], fields: tuple[str, ...]) -> list[dict[str, Any]]:
        if not self.address.startswith(("https://", "http://")):
            raise ValueError(f"gprofiler must be True or a web address, not {self.address!r}.")
        headers = {"Content-Type": "application/json", "User-Agent": f"torchmr/{__version__}"}
        request = urllib.request.Request(self.address.rstrip("/") + service, json.dumps(query).encode(), headers)
        try:
            with urllib.request.urlopen(request, timeout=self.timeout) as answer:
                return [
                    {field: row[field] for field in fields} for row in json.loads(answer.read(LARGEST_ANSWER))["result"]
                ]
        except urllib.error.HTTPError as error:
            with error:  # its text says what was wrong with the query
                problem = f"failed: {error}: {printable(error.read(500).decode(errors='replace'))}"
        except (OSError, http.client.HTTPException) as error:
            problem = f"failed: {error}"
        except (ValueError, KeyError, TypeError) as error:
            problem = f"gave an answer in an unknown form ({error!r})"
        raise ConnectionError(
            f"g:Profiler at {self.address} {problem}. Try again, or use a gene annotation and a GMT file."
        )
