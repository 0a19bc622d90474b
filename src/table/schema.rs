//! The table's JSON Schema, made from the same list of keys that reads it.

use serde_json::{Map, Value, json};

use super::keys::{KEYS, OWN_KEYS, Shape};
use super::toml_file::TOP_KEYS;

pub fn schema() -> Value {
    let job_keys = || KEYS.iter().map(|key| (key.name, key.shape, key.meaning));
    let mut job = object(job_keys());
    job["required"] = json!(["command"]);
    let mut table = object(TOP_KEYS.iter().copied());
    table["properties"]["defaults"] = object(job_keys().filter(|(name, ..)| !OWN_KEYS.contains(name)));
    table["properties"]["jobs"] = json!({ "type": "object", "additionalProperties": job });
    table["$schema"] = json!("https://json-schema.org/draft/2020-12/schema");
    table["title"] = json!("solocron job table");
    table
}

fn object(keys: impl Iterator<Item = (&'static str, Shape, &'static str)>) -> Value {
    let property = |(name, shape, meaning): (&str, Shape, &str)| {
        let mut property = of_shape(shape);
        property["description"] = json!(meaning);
        (name.to_owned(), property)
    };
    json!({ "type": "object", "additionalProperties": false, "properties": keys.map(property).collect::<Map<_, _>>() })
}

fn of_shape(shape: Shape) -> Value {
    let only = |key: &str, value: Value| json!({ "type": "object", "required": [key], "additionalProperties": false, "properties": { key: value } });
    let text = || json!({ "type": "string" });
    let secret = |plain: Value| json!({ "anyOf": [plain, only("env", text()), only("file", text())] });
    match shape {
        Shape::Text => text(),
        Shape::TextOrList => json!({ "type": ["string", "array"], "items": text() }),
        Shape::TextOrFalse => json!({ "type": ["string", "boolean"] }),
        Shape::TextOrNumber => json!({ "type": ["string", "integer"] }),
        Shape::Flag => json!({ "type": "boolean" }),
        Shape::Number => json!({ "type": "integer" }),
        Shape::Choice(words) => json!({ "enum": words }),
        Shape::Url => secret(of_shape(Shape::TextOrFalse)),
        Shape::Env => {
            json!({ "type": "object", "additionalProperties": secret(json!({ "type": ["string", "integer", "boolean"] })) })
        }
        Shape::Notify => {
            let mut webhook = only("webhook", secret(text()));
            webhook["properties"]["output"] = of_shape(Shape::Flag);
            let target =
                json!({ "anyOf": [webhook, only("mail", text()), only("command", of_shape(Shape::TextOrList))] });
            json!({ "anyOf": [{ "type": "array", "items": target }, target] })
        }
    }
}
