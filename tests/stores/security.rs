//! What a URL or the environment asks for by way of security is honoured or refused, and never ignored.

use crate::*;

/// A URL's parameters, the variables, and a part of the error. With no error, the store must be usable.
type Case<'a> = (&'a str, &'a str, Option<&'a str>);

pub const WORKS: Option<&str> = None;
const UNTRUSTED: Option<&str> = Some("invalid peer certificate");
const REFUSED: Option<&str> = Some("asks for security that solocron cannot give");

#[track_caller]
fn check(server: &Server, url: &str, cases: &[Case]) {
    let urls: Vec<_> = cases.iter().map(|(parameters, ..)| format!("{url}?{parameters}")).collect();
    let cases: Vec<_> =
        urls.iter().zip(cases).map(|(url, &(_, variables, error))| (&**url, variables, error)).collect();
    check_urls(server, &cases);
}

/// Tries cases that each have a whole URL. It tries all at once, since each that fails takes seconds to give up.
/// `{dir}` is the server's folder.
#[track_caller]
pub fn check_urls(server: &Server, cases: &[Case]) {
    let start = |(url, variables, _): &Case| {
        let url = server.folder.fill(url);
        let host = Host::new("web-1", url, &server.folder, "[jobs.report]\ncommand = 'true'");
        let variables = server.folder.fill(variables);
        let variables = variables.split_whitespace().map(|pair| pair.split_once('=').unwrap());
        let pause = host.spawn(host.solocron(&["pause", "report"]).env("HOME", host.root()).envs(variables));
        (pause, host)
    };
    let mut started: Vec<_> = cases.iter().map(start).collect();
    let mut wrong = Vec::new();
    for ((pause, _), (url, variables, error)) in started.iter_mut().zip(cases) {
        let (code, said) = (pause.wait(), pause.output());
        let is_right = error.map_or(code == 0, |error| code == 1 && said.contains(error));
        if !is_right || said.contains("hunter") {
            wrong.push(format!("{variables} {url}: wanted {error:?}, got status {code}: {}", said.trim()));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

fn bare_url(server: &Server) -> String {
    server.url().split('?').next().unwrap().to_owned()
}

// MySQL makes itself a certificate, and so always has TLS.
on_each_store!(a_server_without_tls_is_refused_when_tls_is_asked_for: mariadb MariaDb, postgres Postgres);

fn a_server_without_tls_is_refused_when_tls_is_asked_for(kind: Kind) {
    let (server, no_tls) = (Server::start(kind), Some("does not support TLS"));
    let cases = [
        ("ssl=true", "", no_tls),
        ("requireSSL=true", "", no_tls),
        ("ssl-ca=/dev/null", "", no_tls),
        ("tls=skip-verify", "", no_tls),
        ("sslmode=no-verify", "", no_tls),
        ("sslrootcert=system", "", no_tls),
        ("", "PGREQUIRESSL=1", kind.pick(WORKS, WORKS, no_tls)),
    ];
    check(&server, &bare_url(&server), &cases);
}

on_each_store!(other_drivers_ways_to_ask_for_verification_get_it: mariadb MariaDb, mysql MySql, postgres Postgres);

fn other_drivers_ways_to_ask_for_verification_get_it(kind: Kind) {
    let mut server = Server::start(kind);
    let url = bare_url(&server);
    server.enable_tls();
    let cases = [
        ("pool=5&charset=utf8mb4&schema=public&encoding=utf8&reconnect=true&process_limit=2&ttl_seconds=1", "", WORKS),
        ("sslaccept=strict", "", UNTRUSTED),
        ("sslaccept=strict&ssl-ca={dir}/ca.pem", "", WORKS),
        ("sslaccept=accept_invalid_certs", "", WORKS),
        (r#"ssl={"rejectUnauthorized":true}"#, "", UNTRUSTED),
        (r#"ssl={"rejectUnauthorized":false}"#, "", WORKS),
        (r#"ssl={"rejectUnauthorized":false,"passphrase":"hunter2"}"#, "", REFUSED),
        ("ssl_mode=verify_identity", "", UNTRUSTED),
        ("sslMode=VERIFY_IDENTITY&ssl_ca={dir}/ca.pem", "", WORKS),
        ("ssl=true", "", UNTRUSTED),
        ("ssl=true&sslmode=require", "", WORKS),
        ("useSSL=true&verifyServerCertificate=true", "", UNTRUSTED),
        ("useSSL=true&verifyServerCertificate=false", "", WORKS),
        ("ssl-ca={dir}/other.pem", "", UNTRUSTED),
        ("ssl-ca={dir}/ca.pem", "", WORKS),
        ("sslmode=require&sslrootcert={dir}/other.pem", "", UNTRUSTED),
        ("sslmode=require&sslrootcert={dir}/ca.pem", "", WORKS),
        ("sslmode=require&sslrootcert={dir}/absent", "", Some("cannot read the file in the parameter `sslrootcert`")),
        ("sslrootcert=system", "", UNTRUSTED),
        ("sslrootcert=system", "SSL_CERT_FILE={dir}/ca.pem PGSSLROOTCERT={dir}/other.pem", WORKS),
        ("sslmode=require&sslrootcert=system", "PGSSLROOTCERT={dir}/ca.pem", UNTRUSTED),
        ("sslmode=disable&sslrootcert=system", "", UNTRUSTED),
        ("sslmode=no-verify", "", WORKS),
        ("sslmode=no-verify&sslrootcert={dir}/other.pem", "", UNTRUSTED),
        ("sslmode=verify", "", Some("names no known mode")),
        ("ssl=require", "", WORKS),
        ("ssl=verify-full", "", UNTRUSTED),
        ("sslverify=true", "", UNTRUSTED),
        ("sslMode=verify-full&serverSslCert={dir}/ca.pem", "", WORKS),
        ("ssl=true&sslfactory=org.postgresql.ssl.NonValidatingFactory", "", WORKS),
        ("sslmode=require&sslfactory=org.postgresql.ssl.DefaultJavaSSLFactory", "", UNTRUSTED),
        ("sslmode=require&channel_binding=require", "", REFUSED),
        ("channel_binding=prefer&gssencmode=disable&ssl_min_protocol_version=TLSv1.2", "", WORKS),
        ("ssl_min_protocol_version=TLSv1.3", "", REFUSED),
        ("sslcrl={dir}/ca.pem", "", REFUSED),
        ("sslpassword=hunter2", "", REFUSED),
        ("pool=5?sslmode=verify-full", "", Some("put & before it")),
        ("application_name=app#1&sslmode=verify-full", "", Some("%23")),
    ];
    check(&server, &url, &cases);

    // The certificate is not for this name, though its authority is the right one.
    let renamed = kind
        .pick("", "tls-sni-servername=db.test", &format!("host=db.test&hostaddr={}", server.address.ip()))
        .to_owned();
    let asked = format!("{renamed}&sslmode={}&ssl-ca={{dir}}/ca.pem", kind.pick("", "verify_ca", "verify-ca"));
    check(&server, &url, &[(&asked, "", Some("give the name that its certificate has"))]);
}

on_each_store!(the_hosts_authorities_are_trusted_unless_the_url_names_one: redis Redis, mariadb MariaDb, mysql MySql, postgres Postgres);

fn the_hosts_authorities_are_trusted_unless_the_url_names_one(kind: Kind) {
    let mut server = Server::start(kind);
    let sql_url = bare_url(&server);
    let redis_address = server.enable_tls();
    let redis_url = server.url_at(redis_address).replace("redis:", "rediss:");
    let verify = kind.pick("ssl-cert={dir}/cert.pem&ssl-key={dir}/key.pem", "ssl=true", "sslmode=verify-full");
    let [right_ca, wrong_ca] = ["ca", "other"].map(|name| format!("{verify}&ssl-ca={{dir}}/{name}.pem"));
    let unparsable = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
    server.folder.write("mixed.pem", &format!("{unparsable}{}", server.folder.read("ca.pem")));
    let cases = [
        (verify, "SSL_CERT_FILE={dir}/ca.pem", WORKS),
        (verify, "SSL_CERT_FILE={dir}/mixed.pem", WORKS),
        (verify, "SSL_CERT_FILE={dir}/other.pem", UNTRUSTED),
        (verify, "SSL_CERT_FILE={dir}/absent", UNTRUSTED),
        (&right_ca, "SSL_CERT_FILE={dir}/other.pem", WORKS),
        (&wrong_ca, "SSL_CERT_FILE={dir}/ca.pem", UNTRUSTED),
    ];
    check(&server, kind.pick(&redis_url, &sql_url, &sql_url), &cases);
}

on_each_store!(libpqs_variables_about_security_are_honoured_or_refused: postgres Postgres);

fn libpqs_variables_about_security_are_honoured_or_refused(kind: Kind) {
    let mut server = Server::start(kind);
    server.enable_tls();
    server.folder.write("wrong/.postgresql/root.crt", &server.folder.read("other.pem"));
    server.folder.write("right/.postgresql/root.crt", &server.folder.read("ca.pem"));
    let cases = [
        ("", "PGSSLMODE=verify-full", UNTRUSTED),
        ("sslmode=require", "PGSSLMODE=verify-full", WORKS),
        ("", "PGSSLMODE=verify-ful", Some("the variable PGSSLMODE names no known mode")),
        ("", "PGSSLMODE=require PGSSLROOTCERT={dir}/other.pem", UNTRUSTED),
        ("", "PGSSLMODE=require PGSSLROOTCERT={dir}/ca.pem", WORKS),
        ("", "PGSSLROOTCERT={dir}/other.pem", WORKS),
        ("", "PGSSLROOTCERT=system", UNTRUSTED),
        ("", "PGSSLROOTCERT=system SSL_CERT_FILE={dir}/ca.pem", WORKS),
        ("", "PGSSLMODE=no-verify", WORKS),
        ("sslmode=require", "HOME={dir}/wrong", UNTRUSTED),
        ("sslmode=verify-full", "HOME={dir}/right", WORKS),
        ("sslmode=require&sslcert={dir}/cert.pem", "PGSSLKEY={dir}/key.pem", WORKS),
        ("", "PGCHANNELBINDING=require", REFUSED),
        ("channel_binding=disable", "PGCHANNELBINDING=require", WORKS),
        ("", "PGGSSENCMODE=require", REFUSED),
        ("", "PGREQUIREAUTH=scram-sha-256", REFUSED),
        ("", "PGSSLCRL={dir}/ca.pem", REFUSED),
        ("", "PGSERVICE=shop", Some("pg_service.conf")),
        ("service=shop", "", Some("pg_service.conf")),
    ];
    check(&server, &bare_url(&server), &cases);
}

on_each_store!(a_url_with_no_host_reaches_the_server_that_psql_does: postgres Postgres);

fn a_url_with_no_host_reaches_the_server_that_psql_does(kind: Kind) {
    let server = Server::start(kind);
    let (ip, port) = (server.address.ip(), server.address.port());
    let url = format!("postgres://app:{PASSWORD_IN_URL}@/postgres");
    let places = [
        format!("PGHOST={ip} PGPORT={port}"),
        format!("PGHOSTADDR={ip} PGPORT={port}"),
        format!("PGHOST={{dir}} PGPORT={port} PGSSLMODE=require"),
    ];
    for place in &places {
        Ran::of(&mut server.folder.shell(&format!("{place} psql -X -c 'SELECT 1' {url}"))).expect(0);
    }
    check(&server, &url, &places.each_ref().map(|place| ("", place.as_str(), WORKS)));
    let label = format!("cannot use PostgreSQL at {ip}");
    let cases = [
        (&*format!("host={ip}&port={port}"), "PGHOST={dir}/absent", WORKS),
        ("password=wrong", &places[0], Some(&label)),
        ("", "PGHOST={dir} PGPORT=5432x", Some("PGPORT is not a port number")),
        ("", "PGHOST={dir} PGHOSTADDR=db", Some("not an IP address")),
    ];
    check(&server, &url, &cases);
    let with_port = url.replace("@/", &format!("@:{port}/"));
    check(&server, &with_port, &[("", &format!("PGHOST={ip}"), WORKS)]);
}

on_each_store!(a_redis_url_gets_the_tls_that_it_asks_for_or_is_refused: redis Redis);

fn a_redis_url_gets_the_tls_that_it_asks_for_or_is_refused(kind: Kind) {
    let mut server = Server::start(kind);
    let secure = server.enable_tls();
    let no_tls = Some("start it with rediss://");
    let cases = [
        ("pool_size=5&ssl=false", "", WORKS),
        ("ssl=true", "", no_tls),
        ("ssl-ca={dir}/ca.pem", "", no_tls),
        ("ssl_cert_reqs=required", "", no_tls),
    ];
    check(&server, &server.url(), &cases);

    let cases = [
        ("ssl_certfile={dir}/cert.pem&ssl_keyfile={dir}/key.pem&ssl_ca_certs={dir}/ca.pem", "", WORKS),
        ("ssl_certfile={dir}/cert.pem&ssl_keyfile={dir}/key.pem&ssl_ca_certs={dir}/other.pem", "", UNTRUSTED),
        ("ssl-cert={dir}/cert.pem&ssl-key={dir}/key.pem&ssl-ca={dir}/other.pem#insecure", "", Some("remove one")),
        ("ssl-cert={dir}/cert.pem&ssl-key=hunter2", "", Some("cannot read the file in the parameter `ssl-key`")),
        ("ssl-cert={dir}/cert.pem&ssl-key={dir}/key.pem", "", UNTRUSTED),
        ("ssl-cert={dir}/cert.pem&ssl-key={dir}/key.pem&ssl_cert_reqs=none", "", WORKS),
        ("ssl-cert={dir}/cert.pem&ssl-key={dir}/key.pem&ssl_cert_reqs=none&ssl-ca={dir}/other.pem", "", UNTRUSTED),
        ("ssl_ciphers=HIGH", "", REFUSED),
    ];
    for scheme in ["rediss:", "valkeys:"] {
        check(&server, &server.url_at(secure).replace("redis:", scheme), &cases);
    }
}

on_each_store!(a_certificate_that_cannot_be_used_is_named_with_a_remedy_that_works: redis Redis, mariadb MariaDb, postgres Postgres);

fn a_certificate_that_cannot_be_used_is_named_with_a_remedy_that_works(kind: Kind) {
    let mut server = Server::start(kind);
    let sql_url = bare_url(&server);
    let secure = server.enable_tls();
    server.options.extend(kind.pick("--tls-auth-clients optional", "", "").split_whitespace().map(str::to_owned));
    let url = kind.pick(server.url_at(secure).replace("redis:", "rediss:"), sql_url.clone(), sql_url);
    let restart_after = |server: &mut Server, commands: &str| {
        server.crash();
        Ran::of(&mut server.folder.shell(commands)).expect(0);
        server.launch();
    };
    let name = format!("subjectAltName=IP:{}", secure.ip());

    // With no extensions, OpenSSL before 3.2 makes version 1.
    let sign =
        "openssl req -new -key key.pem -subj /CN=store | openssl x509 -req -CA ca.pem -CAkey ca.key -out cert.pem";
    restart_after(&mut server, &format!("{sign} && cp cert.pem old.pem"));
    let text = Ran::of(&mut server.folder.shell("openssl x509 -text -in cert.pem")).stdout;
    if !available("an openssl that makes version 1 certificates", text.contains("Version: 1")) {
        return;
    }
    if kind == Kind::Postgres {
        Ran::of(&mut server.folder.shell(&format!("psql -X -c 'SELECT 1' '{url}?sslmode=require'"))).expect(0);
    }
    let version_1 = Some("X.509 version 1, which solocron cannot use; sign it again as version 3, by adding `-extfile");
    let cases = [
        ("", "", version_1),
        ("sslmode=no-verify", "", kind.pick(WORKS, version_1, version_1)),
        ("ssl-ca={dir}/ca.pem", "", version_1),
    ];
    check(&server, &url, &cases);

    restart_after(&mut server, &format!("echo {name} >extensions && {sign} -extfile extensions"));
    let cases = [
        ("sslmode=no-verify", "", WORKS),
        ("ssl-ca={dir}/ca.pem", "", WORKS),
        (
            "ssl-ca={dir}/ca.pem&ssl-cert={dir}/old.pem&ssl-key={dir}/key.pem",
            "",
            Some("in ssl-cert is of X.509 version 1"),
        ),
    ];
    check(&server, &url, &cases);

    let self_sign = "openssl req -x509 -key key.pem -subj /CN=store -out cert.pem";
    restart_after(&mut server, self_sign);
    check(&server, &url, &[("ssl-ca={dir}/cert.pem", "", Some("-addext basicConstraints=CA:FALSE"))]);
    restart_after(&mut server, &format!("{self_sign} -addext basicConstraints=CA:FALSE -addext {name}"));
    check(&server, &url, &[("ssl-ca={dir}/cert.pem", "", WORKS)]);
}
