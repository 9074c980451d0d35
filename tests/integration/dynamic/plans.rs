//! The plan of each rule. Stored state is valid only under the plan that built it, so a change here costs every
//! user's table a full refresh.

use crate::{faults::execute, support::Project};

const QUERIES: [(&str, &str); 18] = [
    ("filter and projection", "SELECT k + 1 AS j FROM l WHERE v > 3"),
    ("unnest", "SELECT k, tag FROM r CROSS JOIN UNNEST(tags) AS t (tag)"),
    ("union", "SELECT k FROM l UNION SELECT k FROM r"),
    ("inner join", "SELECT l.v, r.x FROM l JOIN r ON l.k = r.k"),
    ("left join", "SELECT l.v, r.x FROM l LEFT JOIN r ON l.k = r.k"),
    ("right join", "SELECT l.v, r.x FROM l RIGHT JOIN r ON l.k = r.k AND l.v < r.k"),
    ("full join", "SELECT l.v, r.x FROM l FULL JOIN r ON l.k = r.k"),
    ("exists", "SELECT v FROM l WHERE EXISTS (SELECT 1 FROM r WHERE r.k = l.k)"),
    (
        "not exists, with a further condition",
        "SELECT v FROM l WHERE NOT EXISTS (SELECT 1 FROM r WHERE r.k = l.k AND r.k > l.v)",
    ),
    ("not in", "SELECT v FROM l WHERE k NOT IN (SELECT k FROM r)"),
    ("scalar subquery", "SELECT k FROM l WHERE v > (SELECT count(*) FROM r)"),
    ("count and sum, with having", "SELECT k, count(*) AS n FROM l GROUP BY k HAVING sum(v) > 1"),
    ("floats", "SELECT sum(x) AS total, avg(x) AS mean FROM r"),
    ("min and max", "SELECT k, min(v) AS least, max(v) AS most FROM l GROUP BY k"),
    ("distinct aggregate", "SELECT k, count(*) AS n, count(DISTINCT v) AS kinds FROM l GROUP BY k"),
    ("other aggregate", "SELECT k, median(x) AS middle FROM r GROUP BY k"),
    ("window", "SELECT k, sum(v) OVER (PARTITION BY k ORDER BY v) AS running FROM l"),
    ("top n", "SELECT k, v FROM (SELECT *, row_number() OVER (PARTITION BY k ORDER BY v) AS n FROM l) WHERE n < 3"),
];

#[tokio::test(flavor = "multi_thread")]
async fn each_rule_has_its_plan() {
    let (project, mut plans) = (Project::new(), String::new());
    project.run("CREATE TABLE l (k BIGINT, v BIGINT); CREATE TABLE r (k BIGINT, x DOUBLE, tags ARRAY<STRING>)");
    for (rule, query) in QUERIES {
        let explain = format!("EXPLAIN CREATE DYNAMIC TABLE t WITH (auto_refresh_mode = incremental) AS {query}");
        let lines = execute(&project, None, &explain).await.unwrap();
        let plan: Vec<_> = lines.iter().filter_map(|line| line.strip_prefix("plan|")).collect();
        plans += &format!("-- {rule}: {query}\n{}\n\n", plan.join("\n"));
    }
    insta::assert_snapshot!(plans);
}
