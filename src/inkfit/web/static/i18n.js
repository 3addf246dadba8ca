// Rendering the message catalogs in the browser. Python generates catalog.js from inkfit/locales.
import { CATALOGS } from "./catalog.js";

// The attribute that holds a code, and the property that receives its text.
const TRANSLATED_PROPERTIES = {
  "data-i18n": "textContent",
  "data-i18n-label": "ariaLabel",
  "data-i18n-placeholder": "placeholder",
};

// A browser that blocks storage throws on any access; the language then lasts for one visit.
export function getStorage() {
  try {
    return localStorage;
  } catch {
    return null;
  }
}

let currentLanguage = (getStorage()?.getItem("language") ?? navigator.language).startsWith("ko") ? "ko" : "en";

const getOtherLanguage = () => (currentLanguage === "ko" ? "en" : "ko");

// Returns the text of a message from the server or from `createMessage`. Other values are unchanged.
export const localize = (value, language = currentLanguage) => value?.translations?.[language] ?? value?.error ?? value;

// Mirrors inkfit.i18n.translate, without format specifications. A parameter may be a message.
export function translate(code, params = {}, language = currentLanguage) {
  let template = CATALOGS[language][code] ?? code;
  if (template.other) template = params.count === 1 ? template.one : template.other;
  return template.replace(/\{(\w+)\}/g, (_, name) => localize(params[name], language));
}

// A message holds its text in every language, so it can be rendered again after a switch.
export function createMessage(code, params) {
  const entries = Object.keys(CATALOGS).map((language) => [language, translate(code, params, language)]);
  return { code, translations: Object.fromEntries(entries) };
}

function translateDocument() {
  document.documentElement.lang = currentLanguage;
  document.getElementById("language").lang = getOtherLanguage();
  for (const [attribute, property] of Object.entries(TRANSLATED_PROPERTIES)) {
    for (const node of document.querySelectorAll(`[${attribute}]`)) node[property] = translate(node.getAttribute(attribute));
  }
}

// Translates the document and calls `render`, now and whenever the language button is pressed.
export function initializeLanguage(render) {
  const renderAll = () => {
    translateDocument();
    render();
  };
  document.getElementById("language").onclick = () => {
    currentLanguage = getOtherLanguage();
    getStorage()?.setItem("language", currentLanguage);
    renderAll();
  };
  renderAll();
}
