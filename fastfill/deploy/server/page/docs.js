// The API reference, with a form to try each route. FastAPI's own would load its scripts from another site.
import { call, json } from "./api.js";

const api = await json("openapi.json");

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function table(headings, rows) {
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  return element("table", {}, row("th", headings), ...rows.map((cells) => row("td", cells)));
}

/** A schema with its reference followed, and without "or null". */
function plain(schema) {
  const inner = schema.$ref ? api.components.schemas[schema.$ref.split("/").pop()] : schema.anyOf?.[0];
  return inner ? { ...plain(inner), ...schema } : schema;
}

function input(name, field, required) {
  const common = { name, required, ariaLabel: name };
  const choices = field.type === "boolean" ? [true, false] : field.enum;
  if (choices) return element("select", common, ...["", ...choices].map((choice) => new Option(choice)));
  const file = field.format === "binary" || field.contentMediaType === "application/octet-stream";
  return element("input", { ...common, type: file ? "file" : "text", placeholder: field.default ?? "" });
}

async function answer(path, form) {
  const given = [...new FormData(form)].filter(([, value]) => value.name !== "");
  try {
    const reply = await call(path.slice(1), form.method === "post" ? Object.fromEntries(given) : undefined);
    const body = await reply.blob();
    if (!body.type.startsWith("image/")) {
      return element("pre", {}, JSON.stringify(JSON.parse(await body.text()), null, 2));
    }
    // In a link, since few browsers show a HEIC or a TIFF.
    const href = URL.createObjectURL(body);
    const picture = element("img", { src: href, alt: `The reply, ${body.type}. Click to save it.` });
    return element("a", { href, download: `reply.${body.type.split("/")[1]}` }, picture);
  } catch (error) {
    return element("p", { className: "error" }, error.message);
  }
}

function section(path, method, route) {
  const form = element("form", { method });
  const output = element("output", {});
  if (route.requestBody) {
    const { properties, required } = plain(route.requestBody.content["multipart/form-data"].schema);
    const rows = [...new Set([...required, ...Object.keys(properties)])].map((name) => {
      const [field, needed] = [plain(properties[name]), required.includes(name)];
      return [name, `${field.description}${needed ? " Required." : ""}`, input(name, field, needed)];
    });
    form.append(table(["Field", "Meaning", "Value"], rows));
  }
  form.append(element("button", { className: "primary" }, "Send"), output);
  form.onsubmit = async (event) => {
    event.preventDefault();
    output.replaceChildren(await answer(path, form));
  };
  const replies = Object.entries(route.responses).map(([status, reply]) => [status, reply.description]);
  const title = element("h2", {}, `${method.toUpperCase()} ${path}`);
  return element("section", {}, title, element("p", {}, route.description), form, table(["Status", "Reply"], replies));
}

document.body.append(element("p", {}, api.info.description));
for (const [path, methods] of Object.entries(api.paths)) {
  for (const [method, route] of Object.entries(methods)) document.body.append(section(path, method, route));
}
