"""A hypothesis that is not arithmetic: a fact about a city is looked up from its country, and from what is asked."""

import carrylens

LANGUAGES = {
    "France": "French",
    "Germany": "German",
    "Italy": "Italian",
    "Spain": "Spanish",
    "Japan": "Japanese",
    "China": "Chinese",
    "Russia": "Russian",
    "Turkey": "Turkish",
}
CITIES = {
    "France": "Paris Lyon Marseille Toulouse Bordeaux Nantes Lille Cannes Rennes Montpellier",
    "Germany": "Berlin Munich Hamburg Frankfurt Cologne Stuttgart Dresden Leipzig Dortmund Bremen",
    "Italy": "Rome Milan Naples Turin Florence Venice Bologna Genoa Palermo Verona",
    "Spain": "Madrid Barcelona Seville Valencia Malaga Bilbao Zaragoza Granada Alicante Murcia",
    "Japan": "Tokyo Osaka Kyoto Hiroshima Nagoya Yokohama Kobe Nagasaki Sapporo Fukuoka",
    "China": "Beijing Shanghai Guangzhou Shenzhen Chengdu Nanjing Wuhan Tianjin Hangzhou Chongqing",
    "Russia": "Moscow Novosibirsk Kazan Sochi Vladivostok Volgograd Omsk Samara Murmansk Irkutsk",
    "Turkey": "Istanbul Ankara Izmir Antalya Bursa Adana Konya Trabzon Gaziantep Eskisehir",
}
COUNTRIES = {city: country for country, cities in CITIES.items() for city in cities.split()}
WORDINGS = {
    "country": "country",
    "nation": "country",
    "located in": "country",
    "language": "language",
    "native language": "language",
    "people speak": "language",
}
EXAMPLES = "Lisbon, country: Portugal\nWarsaw, language: Polish\nOslo, language: Norwegian\nAthens, country: Greece\n"

HYPOTHESIS = carrylens.Hypothesis(
    sample=lambda rng: {"city": rng.choice(list(COUNTRIES)), "wording": rng.choice(list(WORDINGS))},
    text=lambda city, wording: f"{EXAMPLES}{city}, {wording}:",
    variables={"country": lambda city: COUNTRIES[city], "question": lambda wording: WORDINGS[wording]},
    answer=lambda country, question: " " + (country if question == "country" else LANGUAGES[country]),
)
