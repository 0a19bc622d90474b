//! Reads `NAME=value` lines.
//!
//! Nothing is expanded: a password keeps its `$`, and a file that a job's user can write cannot ask for the daemon's
//! variables. Errors give the line's number and never its text.

use super::value::is_variable_name;

pub fn parse(text: &str) -> Result<Vec<(String, String)>, String> {
    let mut variables = Vec::new();
    let mut lines = text.lines().zip(1..);
    while let Some((line, number)) = lines.next() {
        if line.trim_end().contains('\r') {
            return Err(format!("line {number} has a CR inside it; save the file with LF or CRLF line endings"));
        }
        let line = line.trim_start();
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let line = line.strip_prefix("export").filter(|rest| rest.starts_with(char::is_whitespace)).unwrap_or(line);
        let Some((name, value)) = line.split_once('=').filter(|(name, _)| is_variable_name(name.trim())) else {
            return Err(format!("line {number} is not NAME=value"));
        };
        let value = match value.trim_start().chars().next() {
            Some(quote @ ('"' | '\'')) => quoted(&value.trim_start()[1..], quote, lines.by_ref().map(|(line, _)| line))
                .ok_or_else(|| format!("the quotes on line {number} do not enclose the whole value"))?,
            Some('“' | '”' | '‘' | '’' | '„') => {
                return Err(format!("line {number} has typographic quotes; use plain ones"));
            }
            _ => {
                let comment = value.match_indices('#').find(|(at, _)| value[..*at].ends_with(char::is_whitespace));
                value[..comment.map_or(value.len(), |(at, _)| at)].trim().to_owned()
            }
        };
        variables.push((name.trim().to_owned(), value));
    }
    Ok(variables)
}

/// The text up to the closing quote, which may be on a later line. Between double quotes, `\"`, `\\` and `\$` are escapes.
fn quoted<'a>(first: &'a str, quote: char, more: impl Iterator<Item = &'a str>) -> Option<String> {
    let mut value = String::new();
    for line in std::iter::once(first).chain(more) {
        let mut chars = line.chars();
        while let Some(c) = chars.next() {
            let rest = chars.as_str();
            match c {
                '\\' if quote == '"' && rest.starts_with(['"', '\\', '$']) => value.extend(chars.next()),
                _ if c == quote => {
                    return (rest.trim().is_empty() || rest.trim().starts_with('#')).then_some(value);
                }
                _ => value.push(c),
            }
        }
        value.push('\n');
    }
    None
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn values_are_taken_as_people_write_them() {
        let text = "# note\r\nexport A = one two # why\r\nB=pa$$#word\nC=\"x \\\"y\\\"\nz\" # c\nD='\\n$HOME'\nE=";
        let expected = [("A", "one two"), ("B", "pa$$#word"), ("C", "x \"y\"\nz"), ("D", "\\n$HOME"), ("E", "")];
        assert_eq!(parse(text).unwrap(), expected.map(|(name, value)| (name.to_owned(), value.to_owned())));
    }

    #[test]
    fn errors_name_the_line_and_not_its_text() {
        for text in ["A=1\nhunter2", "A=1\nB=2\rC=hunter2", "A=1\nB=\"hunter2", "A=1\nB=“hunter2”", "A=1\nB='hunter'2"]
        {
            let error = parse(text).unwrap_err();
            assert!(error.contains("line 2") && !error.contains("hunter"), "{error}");
        }
    }
}
