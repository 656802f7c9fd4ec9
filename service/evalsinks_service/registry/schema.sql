CREATE TABLE facts (name TEXT PRIMARY KEY, value);
CREATE TABLE files (digest TEXT PRIMARY KEY, content BLOB NOT NULL);
CREATE TABLE snapshots (
    id INTEGER PRIMARY KEY, report TEXT, version INTEGER, digest TEXT, actor TEXT, at TEXT, reason TEXT, body TEXT
);
CREATE INDEX snapshots_of_report ON snapshots (report);
CREATE TABLE versions (report TEXT, number INTEGER, state TEXT, snapshot INTEGER, PRIMARY KEY (report, number));
CREATE TABLE workflows (name TEXT PRIMARY KEY, body TEXT);
CREATE TABLE dashboards (name TEXT PRIMARY KEY, body TEXT);
CREATE TABLE requests (id INTEGER PRIMARY KEY, report TEXT, state TEXT, body TEXT);
CREATE UNIQUE INDEX one_open_request ON requests (report) WHERE state = 'open';
CREATE TABLE record (
    id INTEGER PRIMARY KEY, at TEXT, actor TEXT, via TEXT, action TEXT, subject TEXT, version INTEGER, request INTEGER,
    note TEXT
);
CREATE INDEX record_of_subject ON record (subject, version);

-- `owner` is the process that has the job, until it ends. `simulates` is a snapshot.
CREATE TABLE jobs (id INTEGER PRIMARY KEY, owner TEXT, expires TEXT, simulates INTEGER, body TEXT);
CREATE INDEX jobs_in_order ON jobs (id);
CREATE INDEX jobs_by_expiry ON jobs (expires);
CREATE INDEX simulations ON jobs (simulates) WHERE simulates IS NOT NULL;
CREATE INDEX unfinished_jobs ON jobs (owner) WHERE owner IS NOT NULL;
CREATE TABLE results (job INTEGER PRIMARY KEY REFERENCES jobs, numbers TEXT, document TEXT);
CREATE TABLE job_reports (
    report TEXT, job INTEGER REFERENCES jobs, version INTEGER, PRIMARY KEY (report, job, version)
) WITHOUT ROWID;
CREATE INDEX jobs_of_version ON job_reports (report, version, job);
CREATE TABLE job_runs (run TEXT, job INTEGER REFERENCES jobs, PRIMARY KEY (run, job)) WITHOUT ROWID;

CREATE TABLE runs (
    id TEXT PRIMARY KEY, status TEXT, suite TEXT, target TEXT, samples INTEGER, passed INTEGER, assessed INTEGER,
    ended TEXT, updated INTEGER, delivery TEXT, seen INTEGER, due INTEGER
);
CREATE INDEX runs_by_time ON runs (updated);
CREATE INDEX runs_by_status ON runs (status, updated);
CREATE INDEX runs_by_suite ON runs (suite, updated);
CREATE INDEX runs_by_target ON runs (target, updated);
CREATE INDEX runs_due ON runs (updated) WHERE due;

-- REPLACE fires these only with recursive_triggers on.
CREATE TRIGGER record_kept BEFORE DELETE ON record BEGIN SELECT RAISE(ABORT, 'append only'); END;
CREATE TRIGGER record_fixed BEFORE UPDATE ON record BEGIN SELECT RAISE(ABORT, 'append only'); END;
CREATE TRIGGER snapshots_kept BEFORE DELETE ON snapshots BEGIN SELECT RAISE(ABORT, 'append only'); END;
CREATE TRIGGER snapshots_fixed BEFORE UPDATE ON snapshots BEGIN SELECT RAISE(ABORT, 'append only'); END;
CREATE TRIGGER versions_kept BEFORE DELETE ON versions BEGIN SELECT RAISE(ABORT, 'append only'); END;
CREATE TRIGGER approved_fixed BEFORE UPDATE ON versions WHEN old.state = 'approved'
BEGIN SELECT RAISE(ABORT, 'approved'); END
